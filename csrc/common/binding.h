// Fills the structs of this folder from Python. It takes raw addresses on trust, so the modules that use it are
// private: mdm_kernels/backends/_native.py is their only caller.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>

#include "common/choose.h"
#include "common/classes.h"
#include "common/gradient.h"
#include "common/select.h"
#include "common/walk.h"

namespace mdm::binding {

namespace py = pybind11;

inline void* address_of(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("data_ptr");
  if (tensor == Py_None) return nullptr;
  const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor, name));
  if (!address) throw py::error_already_set();
  return PyLong_AsVoidPtr(address.ptr());
}

template <class T>
struct IsPerRow : std::false_type {};
template <class T>
struct IsPerRow<PerRow<T>> : std::true_type {};

// A struct comes as a tuple of its fields. None or an empty tuple leaves it at its defaults.
template <class T>
void read(PyObject* object, T& value) {
  if constexpr (std::is_pointer_v<T>) {
    value = static_cast<T>(address_of(object));
  } else if constexpr (std::is_floating_point_v<T>) {
    value = PyFloat_AsDouble(object);
  } else if constexpr (!std::is_class_v<T>) {
    value = static_cast<T>(PyLong_AsLongLong(object));
  } else if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) > 0) {
    value.visit_fields([object](auto&... fields) {
      if (PyTuple_GET_SIZE(object) != sizeof...(fields))
        throw py::value_error("the extension is out of date: rebuild it");
      Py_ssize_t next = 0;
      (read(PyTuple_GET_ITEM(object, next++), fields), ...);
    });
  } else if constexpr (IsPerRow<T>::value) {
    read(object, value.value);
  }
}

template <class Call>
Call parse(py::handle tuple) {
  Call call;
  read(tuple.ptr(), call);
  if (PyErr_Occurred()) throw py::error_already_set();
  return call;
}

// For the test that holds each struct to its Python record.
inline py::dict field_names() {
  py::dict names;
  names["SamplingParams"] = SamplingParams::kFields;
  names["RngKeys"] = RngKeys::kFields;
  names["PerRow"] = PerRow<double>::kFields;
  names["Layout"] = Layout::kFields;
  names["RowStats"] = RowStats::kFields;
  names["Canvas"] = Canvas::kFields;
  names["Request"] = Request::kFields;
  names["Guidance"] = Guidance::kFields;
  names["Penalties"] = Penalties::kFields;
  names["Backward"] = Backward::kFields;
  names["Choice"] = Choice::kFields;
  names["CoinFlips"] = CoinFlips::kFields;
  names["Rule"] = Rule::kFields;
  names["Window"] = Window::kFields;
  names["Classes"] = Classes::kFields;
  names["ClassStats"] = ClassStats::kFields;
  names["Automaton"] = Automaton::kFields;
  names["Walk"] = Walk::kFields;
  return names;
}

}  // namespace mdm::binding
