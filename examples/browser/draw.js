// Draws with a kernel on the page's canvas, and again whenever its slider moves.

const [canvas, slider, status] = ["canvas", "input", "p"].map((tag) => document.querySelector(tag));
const { width, height } = canvas, size = 4 * width * height;

export const showError = (error) => (status.textContent = `Failed: ${error.message}`);

/** `launch(device, image, value, grid)` fills the image with RGBA pixels, and returns a caption. */
export async function drawWith(launch) {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw new Error("this browser has no WebGPU");
  const device = await adapter.requestDevice();
  const buffer = device.createBuffer({ size, usage: GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC });
  const readable = device.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });

  async function draw(value) {
    const caption = await launch(device, { buffer, shape: [height, width, 4] }, value, { threads: [height, width] });

    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(buffer, 0, readable, 0, size);
    device.queue.submit([encoder.finish()]);
    await readable.mapAsync(GPUMapMode.READ);
    const pixels = new Uint8ClampedArray(readable.getMappedRange());
    canvas.getContext("2d").putImageData(new ImageData(pixels, width), 0, 0);
    readable.unmap();
    status.textContent = caption;
  }

  // One drawing at a time, and always of the slider's latest value.
  let drawn, queue = Promise.resolve();
  slider.oninput = () => {
    queue = queue.then(() => drawn === slider.valueAsNumber || draw((drawn = slider.valueAsNumber))).catch(showError);
  };
  slider.oninput();
}
