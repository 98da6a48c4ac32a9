// What compiled graphs need beside torch: a way to run in several threads, and small products.

#include <ATen/EmptyTensor.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>
#include <torch/library.h>

#define SCALAR float
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#include "tiles.h"

namespace {

// Torch's own binding holds Python's global lock throughout a run. A custom class does not.
struct Library : torch::CustomClassHolder {
    torch::inductor::AOTIModelContainerRunnerCpu runner;

    Library(std::string path, std::int64_t lanes) : runner(path, lanes) {}

    std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) { return runner.boxed_run(std::move(inputs)); }
};

Operand operand_of(const at::Tensor& matrices) {
    Scalar* data = const_cast<Scalar*>(matrices.const_data_ptr<Scalar>());
    return {data, matrices.dim() == 3 ? matrices.stride(0) : 0, 0, matrices.stride(-2), matrices.stride(-1)};
}

// mm or bmm, on one thread. For small matrices, a BLAS library spends most of its time preparing.
at::Tensor product(const at::Tensor& first, const at::Tensor& second) {
    const Operand left = operand_of(first), right = operand_of(second);
    const Index tasks = first.dim() == 3 ? first.size(0) : 1, rows = first.size(-2), depth = first.size(-1);
    const Index width = second.size(-1), padded = (width + LANES - 1) / LANES * LANES;
    at::DimVector shape(first.sizes());
    shape.back() = width;
    at::Tensor result = at::detail::empty_cpu(shape, at::kFloat);
    thread_local std::vector<Scalar> storage;
    Scalar* packed = aligned(storage, (depth + rows) * padded);
    for (Index task = 0; task < tasks; task++) {
        if (task == 0 || right.task != 0) pack(right.data + task * right.task, right, depth, width, packed, padded);
        Scalar* out = result.mutable_data_ptr<Scalar>() + task * rows * width;
        Scalar* whole_vectors = padded == width ? out : packed + depth * padded;
        cover(rows, padded, [&](auto tile, Index top, Index count, Index column) LAMBDA {
            const Scalar* starts[tile.rows];
            UNROLLED(int r = 0; r < tile.rows; r++)
                starts[r] = left.data + task * left.task + (top + std::min<Index>(r, count - 1)) * left.row;
            for (Index k = 0; k < depth; k++)
                tile.add_product([&](int r) LAMBDA { return starts[r][k * left.column]; }, packed + k * padded + column);
            tile.store([&](int r) LAMBDA { return whole_vectors + (top + r) * padded + column; }, count, false);
        });
        for (Index row = 0; padded != width && row < rows; row++) std::copy_n(whole_vectors + row * padded, width, out + row * width);
    }
    return result;
}

}  // namespace

TORCH_LIBRARY(metalearn_compiled, module) {
    module.class_<Library>("Library").def(torch::init<std::string, std::int64_t>()).def("run", &Library::run);
}

TORCH_LIBRARY_IMPL(metalearn, CPU, module) { module.impl("product", product); }
