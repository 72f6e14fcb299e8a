"""Each rule of the lint refuses something that plain C++ accepts."""

import pytest

from tests.emulator import CompileError
from tests.metal.test_emulator import run

pytestmark = pytest.mark.metal


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("const threadgroup float* p = x;", "cannot initialize"),
        ("const thread float* p = x;", "cannot initialize"),
        ("x[i] = 0;", "read-only"),
        ("bfloat b = x[i];", "implicit-float-conversion"),
        ("y[i] = max(i, uint(1));", "ambiguous"),
        ("float a[i + 1];", "variable length"),
        ("float f; y[i] = f;", "uninitialized"),
        ("y[i] = *(const device float*)x;", "C-style pointer cast"),
        ("const_cast<device float*>(x)[i] = 0;", "const_cast"),
        ("auto f = [&](int j) { return j; };", "lambda"),
        ("float f = 0; float* p = &f;", "without an address space"),
        ("float f = 0; float& r = f;", "without an address space"),
        ("float f = 0; y[i] = *reinterpret_cast<float*>(&f);", "without an address space"),
        ("static int count = 0;", "static local"),
        ("long long n = 0;", "long long"),
        ("double d = 0;", "keyword that Metal lacks"),
        ("int kernel = 0;", "reserved word"),
        ("int half = 0;", "reserved word"),
        ("// naïve", "non-ASCII"),
        ("y[i] = simd_shuffle_down(x[i], 1);", "not emulated"),
    ],
)
def test_in_the_body(body, complaint):
    with pytest.raises(CompileError, match=complaint):
        run(body)


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ("int f(int n) { return n ? f(n - 1) : 0; }", "recursion: f"),
        ("int f(int n) { return g(n); } int g(int n) { return f(n); }", "recursion: g"),
        ("constexpr int SIZE = 4;", "global without `constant`"),
        ("void f() { threadgroup float shared[4]; }", "declared in a helper"),
        ("void f(float* p) {}", "without an address space"),
        ("int f(int n) { if (n) return 1; }", "does not return a value"),
        ("struct Limits {};", "redefinition of 'Limits'"),
        ("float hypot(float a, float b) { return a; }", "redefinition of 'hypot'"),
        ("constant constexpr int RMS_N_READS = 2;", "declaration of 'RMS_N_READS'"),
    ],
)
def test_in_the_header(header, complaint):
    with pytest.raises(CompileError, match=complaint):
        run("", header)
