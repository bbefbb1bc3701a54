// A recorded step on the CPU: a list of ops at fixed addresses, which runs without Python.
#pragma once

#include <pybind11/pybind11.h>

namespace sfi::binding {

// Adds the class `Tape`. sfi_cuda/_native/tape.py fills it, and keeps its tensors alive.
void define_tape(pybind11::module_& module);

}  // namespace sfi::binding
