// The Python module.
#include "common/binding.h"
#include "cuda/call.h"

namespace py = pybind11;

namespace mdm::cuda {
namespace {

// `allocate(bytes)` returns a tensor on the device. It is called at most once.
template <class Call>
void bound(py::handle call_fields, py::handle queue_fields, py::handle allocate) {
  const Call call = binding::parse<Call>(call_fields);
  const Queue queue = binding::parse<Queue>(queue_fields);
  const int64_t bytes = workspace_bytes(queue, call);
  const py::object workspace = bytes ? allocate(bytes) : py::none();
  char* const address = binding::parse<char*>(workspace);
  const py::gil_scoped_release release;  // A launch blocks when the stream's queue is full.
  run(queue, call, address);
}

}  // namespace
}  // namespace mdm::cuda

PYBIND11_MODULE(_cuda_native, module) {
  using namespace mdm;
  module.def("problem_with", cuda::problem_with);
  module.def("field_names", binding::field_names);
  module.def("draw", cuda::bound<Draw>);
  module.def("select", cuda::bound<Selection>);
  module.def("gradient", cuda::bound<Gradient>);
  module.def("draw_by_class", cuda::bound<ClassDraw>);
  module.def("choose", cuda::bound<Choice>);
  module.def("flip_coins", cuda::bound<CoinFlips>);
  module.def("random_words", cuda::bound<RandomWords>);
}
