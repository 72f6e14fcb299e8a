// mlxserve.ops._cpu: hands Python's numbers and buffers to calls.h, and runs the call without the GIL.
#include <Python.h>

#include <utility>

#include "calls.h"
#include "processor.h"

namespace mlxserve {
namespace {

constexpr const char* kContextName = "mlxserve.ops._cpu.Context";
constexpr int kMostArguments = 24;
constexpr int kMostThreads = 1024;

Argument::Kind kind_of(const Py_buffer& view) {
  if (view.ndim < 1 || view.ndim > 2 || !PyBuffer_IsContiguous(&view, 'C')) return Argument::kOtherArray;
  const char* format = view.format ? view.format : "B";
  if (*format == '<' || *format == '=') format++;
  if (!strcmp(format, "f")) return Argument::kFloat32s;
  if (!strcmp(format, "i")) return Argument::kInt32s;
  return strcmp(format, "B") ? Argument::kOtherArray : Argument::kBytes;
}

// Keeps the buffers of a call alive until it ends.
class Borrowed {
 public:
  ~Borrowed() {
    for (int i = 0; i < view_count_; i++) PyBuffer_Release(&views_[i]);
  }

  // False if a Python exception was raised.
  bool add(PyObject* object) {
    Argument& argument = arguments_[count_++] = {};
    if (object == Py_None) return true;
    if (!PyObject_CheckBuffer(object) || !PySequence_Check(object)) {
      argument.kind = Argument::kNumber;
      argument.number = PyLong_Check(object) ? PyLong_AsDouble(object) : PyFloat_AsDouble(object);
      return argument.number != -1 || !PyErr_Occurred();
    }
    Py_buffer& view = views_[view_count_];
    if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) return false;
    view_count_++;
    argument.kind = kind_of(view);
    if (argument.kind != Argument::kOtherArray)
      argument = {argument.kind, 0, view.buf, view.ndim == 2 ? view.shape[0] : 1, view.shape[view.ndim - 1],
                  !view.readonly};
    return true;
  }

  Arguments arguments() const { return {arguments_, count_}; }

 private:
  Argument arguments_[kMostArguments];
  Py_buffer views_[kMostArguments];
  int count_ = 0, view_count_ = 0;
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

template <class Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* dispatch(const Call& call, PyObject* const* objects, Py_ssize_t count) {
  if (count < 1 || count > kMostArguments)
    return PyErr_Format(PyExc_TypeError, "wrong arguments to %s", call.name);
  Context* context = static_cast<Context*>(PyCapsule_GetPointer(objects[0], kContextName));
  if (!context) return nullptr;
  Borrowed borrowed;
  for (Py_ssize_t i = 1; i < count; i++)
    if (!borrowed.add(objects[i])) return nullptr;
  auto run = [&] {
    const WithoutGil released;
    const std::lock_guard<std::mutex> lock(context->busy);
    Arguments arguments = borrowed.arguments();
    return call.run(*context, arguments);
  };
  return translating_errors([&] { return PyLong_FromLong(run()); });
}

template <size_t Index>
PyObject* entry(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  return dispatch(kCalls[Index], objects, count);
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const std::vector<InstructionSet> usable = usable_instruction_sets();
  PyObject* names = PyList_New(usable.size());
  for (size_t i = 0; names && i < usable.size(); i++) {
    PyObject* name = PyUnicode_FromString(usable[i].name);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

void delete_context(PyObject* capsule) {
  delete static_cast<Context*>(PyCapsule_GetPointer(capsule, kContextName));
}

PyObject* new_context(PyObject*, PyObject* tuple) {
  const char* name;
  int threads;
  if (!PyArg_ParseTuple(tuple, "si", &name, &threads)) return nullptr;
  return translating_errors([&]() -> PyObject* {
    require(threads >= 1 && threads <= kMostThreads, "threads", "must be from 1 to 1024");
    for (const InstructionSet& usable : usable_instruction_sets())
      if (!strcmp(usable.name, name))
        return PyCapsule_New(new Context(*usable.kernels, threads), kContextName, delete_context);
    return PyErr_Format(PyExc_ValueError, "this processor cannot run %s", name);
  });
}

template <size_t... Index>
PyMethodDef* methods(std::index_sequence<Index...>) {
  static PyMethodDef table[] = {
      {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
      {"new_context", new_context, METH_VARARGS, nullptr},
      {kCalls[Index].name, PyCFunction(reinterpret_cast<void (*)()>(entry<Index>)), METH_FASTCALL,
       nullptr}...,
      {},
  };
  return table;
}

}  // namespace
}  // namespace mlxserve

PyMODINIT_FUNC PyInit__cpu() {
  using namespace mlxserve;
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT,
      "_cpu",
      nullptr,
      0,
      methods(std::make_index_sequence<std::size(kCalls)>{}),
      nullptr,
      nullptr,
      nullptr,
      nullptr,
  };
  return PyModule_Create(&definition);
}
