// The page's half of device.py.

const STORAGE = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
const buffers = new Map(), modules = new Map(), pipelines = new Map();
let gpu;

function record(work) {
  const encoder = gpu.createCommandEncoder();
  work(encoder);
  gpu.queue.submit([encoder.finish()]);
}

const decode = Uint8Array.fromBase64 ?? ((text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0)));

// Users would see a warning in their console, so it counts too. Chromium answers only once for each module.
async function compileModule(code) {
  gpu.pushErrorScope("validation");
  const module = gpu.createShaderModule({ code });
  const [{ messages }] = await Promise.all([module.getCompilationInfo(), gpu.popErrorScope()]);
  if (messages.length) {
    const lines = code.split("\n");
    throw new Error(messages.map((m) => `${m.lineNum}: ${m.message}\n${lines[m.lineNum - 1]}`).join("\n"));
  }
  return module;
}

const commands = {
  allocate: (id, size) => buffers.set(id, gpu.createBuffer({ size, usage: STORAGE })),
  free(id) {
    buffers.get(id).destroy();
    buffers.delete(id);
  },
  upload: (id, offset, data) => gpu.queue.writeBuffer(buffers.get(id), offset, decode(data)),
  clear: (id, size) => record((encoder) => encoder.clearBuffer(buffers.get(id), 0, size)),
  copy: (to, from, size) =>
    record((encoder) => encoder.copyBufferToBuffer(buffers.get(from), 0, buffers.get(to), 0, size)),
  finish: () => gpu.queue.onSubmittedWorkDone(),

  async download(id, offset, size) {
    const staging = gpu.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    record((encoder) => encoder.copyBufferToBuffer(buffers.get(id), offset, staging, 0, size));
    await staging.mapAsync(GPUMapMode.READ);
    const reader = new FileReader();
    reader.readAsDataURL(new Blob([staging.getMappedRange()]));
    await new Promise((done) => (reader.onload = done));
    staging.destroy();
    return reader.result.split(",")[1];
  },

  async compile(id, code, entryPoint, types) {
    if (!modules.has(code)) modules.set(code, await compileModule(code));
    const module = modules.get(code);
    const entries = types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
    const layout = gpu.createPipelineLayout({ bindGroupLayouts: [gpu.createBindGroupLayout({ entries })] });
    pipelines.set(id, gpu.createComputePipeline({ layout, compute: { module, entryPoint } }));
  },

  // The parameter block is the resource that is text.
  launch(id, resources, x, y) {
    const pipeline = pipelines.get(id);
    const entries = resources.map((resource, binding) => {
      if (typeof resource !== "string") return { binding, resource: { buffer: buffers.get(resource) } };
      const data = decode(resource);
      const buffer = gpu.createBuffer({ size: data.length, usage: GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST });
      gpu.queue.writeBuffer(buffer, 0, data);
      return { binding, resource: { buffer } };
    });
    record((encoder) => {
      const pass = encoder.beginComputePass();
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, gpu.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
      pass.dispatchWorkgroups(x, y);
      pass.end();
    });
  },
};

// No limit is raised, so the device has WebGPU's defaults.
export async function open(requiredFeatures) {
  const adapter = await navigator.gpu.requestAdapter();
  if (!adapter) throw new Error("there is no WebGPU adapter");
  gpu = await adapter.requestDevice({ requiredFeatures });
  return gpu.limits.maxStorageBufferBindingSize;
}

// Returns the last command's result.
export async function run(batch) {
  let result, error;
  gpu.pushErrorScope("validation");
  try {
    for (const [name, ...values] of batch) result = await commands[name](...values);
  } finally {
    error = await gpu.popErrorScope();
  }
  if (error) throw new Error(error.message);
  return result;
}
