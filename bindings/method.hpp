// From a function of Arguments to an entry of a method table.
#pragma once

#include <algorithm>

#include "arguments.hpp"

namespace narrowbit::bindings {

template <class Operation, class... Values>
PyObject* call(Operation operation, const Context& context, const Values&... values) {
  without_gil([&] { operation(context, values...); });
  Py_RETURN_NONE;
}

template <std::size_t Size>
struct Name {
  char text[Size]{};
  constexpr Name(const char (&literal)[Size]) { std::copy_n(literal, Size, text); }
};

template <Name Operation, PyObject* (*Body)(Arguments&)>
PyMethodDef method() {
  const auto entry = +[](PyObject* /*module*/, PyObject* const* values, Py_ssize_t count) {
    return translate_errors([&] {
      Arguments arguments(Operation.text, values, count);
      return Body(arguments);
    });
  };
  return {Operation.text, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
          METH_FASTCALL, nullptr};
}

}  // namespace narrowbit::bindings
