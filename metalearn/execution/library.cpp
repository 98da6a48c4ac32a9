// Runs a compiled graph without Python's global lock, which torch's own binding holds throughout.

#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>
#include <torch/library.h>

namespace {

struct Library : torch::CustomClassHolder {
    torch::inductor::AOTIModelContainerRunnerCpu runner;

    Library(std::string path, std::int64_t lanes) : runner(path, lanes) {}

    std::vector<at::Tensor> run(std::vector<at::Tensor> inputs) { return runner.boxed_run(std::move(inputs)); }
};

}  // namespace

TORCH_LIBRARY(metalearn_compiled, module) {
    module.class_<Library>("Library").def(torch::init<std::string, std::int64_t>()).def("run", &Library::run);
}
