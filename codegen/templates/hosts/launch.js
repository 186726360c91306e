const INTEGER_RANGES = { i32: [-(2 ** 31), 2 ** 31 - 1], u32: [0, 2 ** 32 - 1], bool: [0, 1] };
// For each GPUDevice: its shader module, and a pipeline for each entry point used so far.
const compiled = new WeakMap();

const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const areCounts = (list) => Array.isArray(list) && list.every((n) => Number.isInteger(n) && n >= 0 && n < 2 ** 31);
const isWritten = ({ access }) => access.endsWith("write");

async function launch(kernel, device, args, options) {
  const grid = checkGrid(kernel, options?.[kernel.launch]);
  const values = checkArguments(kernel, args ?? {}, grid);
  const missing = NEEDS.find((feature) => !device.features.has(feature));
  if (missing) throw new TypeError(`${kernel.name}: request the device with the feature "${missing}"`);
  if (grid.includes(0)) return;
  const entry = kernel.entry_points.findLast(({ row_multiples }) =>
    row_multiples.every(([name, multiple]) => values.get(name).shape.at(-1) % multiple === 0));

  const temporaries = [];
  const temporary = (size, usage) => {
    temporaries.push(device.createBuffer({ size: Math.max(size, 16), usage: usage | GPUBufferUsage.COPY_DST }));
    return temporaries.at(-1);
  };
  let report, scopes;
  device.pushErrorScope("validation");
  device.pushErrorScope("out-of-memory");
  try {
    report = submit(device, entry, values, grid, temporary);
  } finally {
    scopes = [device.popErrorScope(), device.popErrorScope()];
    for (const buffer of temporaries) if (buffer !== report) buffer.destroy();
  }
  try {
    const error = (await Promise.all(scopes)).find(Boolean);
    if (error) throw new Error(`${kernel.name}: ${error.message}`, { cause: error });
    if (!report) return;
    await report.mapAsync(GPUMapMode.READ);
    const failure = entry.failures[new Uint32Array(report.getMappedRange())[0] - 1];
    if (!failure) return;
    throw Object.assign(new Error(`${failure.message} (in ${kernel.name}, ${failure.source})`), { name: failure.error });
  } finally {
    report?.destroy();
  }
}

function checkGrid(kernel, given) {
  const grid = Array.isArray(given) ? given : [given];
  if (grid.length !== kernel.grid_rank || !areCounts(grid)) {
    const wanted = kernel.grid_rank === 1 ? "a count" : `${kernel.grid_rank} counts`;
    throw new TypeError(`${kernel.name}: { ${kernel.launch} } must be ${wanted} below 2^31, not ${given}`);
  }
  if (product(grid) > kernel.max_grid) {
    throw new RangeError(`${kernel.name}: ${given} is more than the limit of ${kernel.max_grid} ${kernel.launch}`);
  }
  return grid;
}

// Returns a Map from each argument's name to its checked value.
function checkArguments(kernel, args, grid) {
  const values = new Map();
  for (const argument of kernel.arguments) {
    const where = `${kernel.name}: '${argument.name}'`;
    const value = Object.hasOwn(args, argument.name) ? args[argument.name] : undefined;
    values.set(argument.name, (argument.kind === "array" ? checkArray : checkScalar)(where, argument, value));
    for (const { axis, grid_axis, by } of argument.covered ?? []) {
      const inThreads = by === "global_id" && kernel.launch === "blocks";
      const needed = grid[grid_axis] * (inThreads ? kernel.block[grid_axis] : 1), extent = value.shape.at(axis);
      if (needed > extent && !grid.includes(0)) {
        throw new RangeError(`${where} has ${extent} elements along axis ${axis}, but ${by} reaches ${needed - 1}`);
      }
    }
  }
  const unknown = Object.keys(args).find((name) => !values.has(name));
  if (unknown !== undefined) throw new TypeError(`${kernel.name} has no argument '${unknown}'`);
  const arrays = [...values.values()].filter((value) => value.buffer && value.size);
  for (const array of arrays.filter(isWritten)) {
    const twin = arrays.find((other) => other !== array && other.buffer === array.buffer);
    if (twin) throw new TypeError(`${kernel.name}: '${array.name}' is written, so '${twin.name}' needs another buffer`);
  }
  return values;
}

function checkArray(where, { name, element, rank, any_rank, fields, access }, value) {
  const { buffer, shape } = value ?? {};
  if (typeof buffer?.mapAsync !== "function" || !areCounts(shape)) {
    throw new TypeError(`${where} must be { buffer, shape }: a GPUBuffer and an array of counts`);
  }
  if (any_rank ? shape.length < rank : shape.length !== rank) {
    throw new TypeError(`${where} must have rank ${any_rank ? "at least " : ""}${rank}, but its shape is [${shape}]`);
  }
  if (fields.length && shape.at(-1) !== fields.length) {
    throw new TypeError(`${where} must hold ${fields.length} fields along its last axis, not ${shape.at(-1)}`);
  }
  if (product(shape) >= 2 ** 31) throw new RangeError(`${where} must have fewer than 2^31 elements`);
  const width = element === "bool" ? 1 : element.match(/\d+/)[0] / 8;
  const size = Math.ceil((product(shape) * width) / 16) * 16;
  if (buffer.size < size) {
    throw new RangeError(`${where} needs a buffer of ${size} bytes (a multiple of 16), but has ${buffer.size}`);
  }
  return { name, access, buffer, shape, width, size, offset: 0 };
}

// Returns a Map from each part's path, as text, to its number.
function checkScalar(where, { parts }, value) {
  const flatten = (item, path) =>
    Array.isArray(item) ? item.flatMap((inner, at) => flatten(inner, [...path, at])) : [[`${path}`, item]];
  const given = new Map(value === undefined ? parts.map((part) => [`${part.path}`, part.default]) : flatten(value, []));
  for (const { type, path } of parts) {
    const number = given.get(`${path}`), range = INTEGER_RANGES[type], kind = type === "bool" ? "boolean" : "number";
    if (given.size !== parts.length || typeof number !== kind) {
      throw new TypeError(`${where} must be ${path.length ? `an array of ${parts.length} values` : `a ${kind}`}, not ${value}`);
    }
    const fits = range
      ? Number.isInteger(+number) && range[0] <= number && number <= range[1]
      : Number.isFinite(Math.fround(number)) === Number.isFinite(number);
    if (!fits) throw new RangeError(`${where} is ${value}, which does not fit in ${type}`);
  }
  return given;
}

// Returns the buffer to read the status word from, if there is one.
function submit(device, entry, values, grid, temporary) {
  const { STORAGE, UNIFORM, COPY_SRC, MAP_READ } = GPUBufferUsage;
  const encoder = device.createCommandEncoder(), copiesBack = [];
  let report;
  const resourceFor = ({ kind, arrays: names }) => {
    if (kind === "parameters") {
      const buffer = temporary(entry.parameters_size, UNIFORM);
      device.queue.writeBuffer(buffer, 0, packParameters(entry, values, grid));
      return { buffer };
    }
    if (kind === "status") {
      const buffer = temporary(4, STORAGE | COPY_SRC);
      copiesBack.push([buffer, 0, (report = temporary(4, MAP_READ)), 0, 4]);
      return { buffer };
    }
    const arrays = names.map((name) => values.get(name));
    if (arrays.length === 1 && arrays[0].size) return { buffer: arrays[0].buffer, size: arrays[0].size };
    // Arrays that share a binding go through a copy. So does an empty one, which can't be bound.
    const buffer = temporary(arrays.reduce((total, { size }) => total + size, 0), STORAGE | COPY_SRC);
    let start = 0;
    for (const array of arrays.filter(({ size }) => size)) {
      encoder.copyBufferToBuffer(array.buffer, 0, buffer, start, array.size);
      if (isWritten(array)) copiesBack.push([buffer, start, array.buffer, 0, array.size]);
      array.offset = start / array.width;
      start += array.size;
    }
    return { buffer };
  };
  // The parameter block comes after the arrays, so their offsets are known by then.
  const entries = entry.bindings.map((each) => ({ binding: each.binding, resource: resourceFor(each) }));
  const { pipeline, layout } = pipelineFor(device, entry), pass = encoder.beginComputePass();
  pass.setPipeline(pipeline);
  pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
  pass.dispatchWorkgroups(...groupsFor(entry.dispatch, grid));
  pass.end();
  for (const copy of copiesBack) encoder.copyBufferToBuffer(...copy);
  device.queue.submit([encoder.finish()]);
  return report;
}

function packParameters(entry, values, grid) {
  const block = new DataView(new ArrayBuffer(entry.parameters_size));
  for (const { type, offset, holds, argument, axis, path } of entry.parameters) {
    const value = values.get(argument);
    const number = {
      scalar: () => value.get(`${path}`),
      grid: () => grid[axis],
      extent: () => value.shape.at(axis),
      stride: () => product(value.shape.slice(axis).slice(1)),
      offset: () => value.offset,
    }[holds]();
    block[type === "f32" ? "setFloat32" : "setUint32"](offset, number, true);
  }
  return block.buffer;
}

function groupsFor({ lanes, units_per_group, max_groups_x }, grid) {
  const count = Math.ceil((product(grid.slice(0, -1)) * Math.ceil(grid.at(-1) / lanes)) / units_per_group);
  const rows = Math.ceil(count / max_groups_x);
  return [Math.ceil(count / rows), rows];
}

function pipelineFor(device, entry) {
  if (!compiled.has(device)) compiled.set(device, { module: device.createShaderModule({ code: WGSL }), made: new Map() });
  const { module, made } = compiled.get(device);
  if (!made.has(entry)) {
    // An automatic layout would leave out the arrays that the kernel doesn't use.
    const entries = entry.bindings.map((each) => {
      const type = each.kind === "parameters" ? "uniform" : isWritten(each) ? "storage" : "read-only-storage";
      return { binding: each.binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } };
    });
    const layout = device.createBindGroupLayout({ entries });
    const pipeline = device.createComputePipeline({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: entry.name },
    });
    made.set(entry, { pipeline, layout });
  }
  return made.get(entry);
}
