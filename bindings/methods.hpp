// The module's functions, as null-terminated tables.
#pragma once

#include <Python.h>

namespace narrowbit::bindings {

PyMethodDef* operation_methods();
PyMethodDef* attention_methods();
PyMethodDef* fused_methods();
PyMethodDef* runtime_methods();

}  // namespace narrowbit::bindings
