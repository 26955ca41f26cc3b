// The Python module.
#include <utility>

#include "common/binding.h"
#include "cpu/calls.h"
#include "cpu/instruction_sets.h"

namespace py = pybind11;

namespace mdm::cpu {
namespace {

// Returns the numbers of invalid rows and of rows that were redone in float64.
template <class Call>
std::pair<int64_t, int64_t> bound(py::handle fields, size_t instruction_set, int threads) {
  const Call call = binding::parse<Call>(fields);
  const Machine machine = {instruction_sets().at(instruction_set).kernels, threads};
  const py::gil_scoped_release release;
  const Tally tally = run(call, machine);
  return {tally.invalid, tally.redone};
}

}  // namespace
}  // namespace mdm::cpu

PYBIND11_MODULE(_cpu_native, module) {
  using namespace mdm;
  module.def("instruction_sets", [] {
    py::list names;
    for (const cpu::InstructionSet& set : cpu::instruction_sets()) names.append(set.name);
    return names;
  });
  module.def("field_names", binding::field_names);
  module.def("draw", cpu::bound<Draw>);
  module.def("select", cpu::bound<Selection>);
  module.def("gradient", cpu::bound<Gradient>);
  module.def("draw_by_class", cpu::bound<ClassDraw>);
  module.def("walk", cpu::bound<Walking>);
  module.def("choose", cpu::bound<Choice>);
  module.def("flip_coins", cpu::bound<CoinFlips>);
  module.def("random_words", cpu::bound<RandomWords>);
}
