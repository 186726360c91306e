// Launches an exported kernel through OpenCL, with no Python. In this folder:
//
//   fourfold compile stats.py --out shaders --host c
//   cc main.c -lOpenCL -o main
//   ./main shaders/opencl/stats.cl 2  3 4  5 12
//
// After the shader file come the length of a row, and then the rows.

#define CL_TARGET_OPENCL_VERSION 120
#ifdef __APPLE__
#include <OpenCL/cl.h>
#else
#include <CL/cl.h>
#endif
#include <stdio.h>
#include <stdlib.h>

#include "shaders/c/stats.h"

static void require(bool holds, const char *task) {
    if (holds) return;
    fprintf(stderr, "could not %s\n", task);
    exit(1);
}

static char *read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "open the shader file");
    long size = ftell(file);
    char *text = size < 0 ? NULL : calloc((size_t)size + 1, 1);
    rewind(file);
    require(text && fread(text, 1, (size_t)size, file) == (size_t)size, "read the shader file");
    fclose(file);
    return text;
}

static cl_device_id first_device(void) {
    cl_platform_id platforms[16];
    cl_uint count = 0;
    cl_device_id device = NULL;
    clGetPlatformIDs(16, platforms, &count);
    for (cl_uint i = 0; i < count && i < 16 && !device; i++)
        clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    require(device, "find an OpenCL device");
    return device;
}

static cl_mem bind_buffer(cl_context context, cl_kernel kernel, cl_uint binding, void *data, size_t size) {
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, size, data, NULL);
    require(buffer && !clSetKernelArg(kernel, binding, sizeof buffer, &buffer), "bind a buffer");
    return buffer;
}

int main(int argc, char **argv) {
    const int32_t count = argc - 3, cols = count > 0 ? atoi(argv[2]) : 0;
    if (cols < 1 || count % cols) {
        fprintf(stderr, "usage: %s SHADER_FILE ROW_LENGTH NUMBER... (whole rows)\n", argv[0]);
        return 2;
    }
    const int32_t rows = count / cols;
    float *x = calloc(count, sizeof *x), *out = calloc(rows, sizeof *out);
    require(x && out, "allocate memory");
    for (int32_t i = 0; i < count; i++) {
        char *end;
        x[i] = strtof(argv[3 + i], &end);
        require(end != argv[3 + i] && !*end, "read a number");
    }

    const fourfold_entry_point *entry = &stats_row_norm_opencl;
    const char *source = read_file(argv[1]);
    cl_device_id device = first_device();
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    require(!clBuildProgram(program, 1, &device, entry->options, NULL, NULL), "build the shader file");
    cl_kernel kernel = clCreateKernel(program, entry->name, NULL);
    require(kernel, "find the entry point");

    uint32_t status = 0, groups[2];
    const stats_row_norm_opencl_params params = {
        .scale = 1.0f, .blocks = rows, .x_extent_0 = rows, .x_extent_1 = cols, .out_extent_0 = rows,
    };
    bind_buffer(context, kernel, stats_row_norm_opencl_binding_x, x, count * sizeof *x);
    cl_mem results = bind_buffer(context, kernel, stats_row_norm_opencl_binding_out, out, rows * sizeof *out);
    cl_mem word = bind_buffer(context, kernel, entry->status_binding, &status, sizeof status);
    require(!clSetKernelArg(kernel, entry->parameters_binding, sizeof params, &params), "set the parameters");

    require(fourfold_groups(entry, &rows, groups), "launch so many blocks");
    const size_t local[2] = {entry->group_size, 1}, global[2] = {groups[0] * local[0], groups[1]};
    require(!clEnqueueNDRangeKernel(queue, kernel, 2, NULL, global, local, 0, NULL, NULL), "launch");
    require(!clEnqueueReadBuffer(queue, results, CL_TRUE, 0, rows * sizeof *out, out, 0, NULL, NULL), "read");
    require(!clEnqueueReadBuffer(queue, word, CL_TRUE, 0, sizeof status, &status, 0, NULL, NULL), "read");

    if (status) {
        const fourfold_failure *failure = &entry->failures[status - 1];
        fprintf(stderr, "%s: %s (%s)\n", failure->error, failure->message, failure->source);
        return 1;
    }
    for (int32_t row = 0; row < rows; row++) printf("%.9g\n", out[row]);
    return 0;
}
