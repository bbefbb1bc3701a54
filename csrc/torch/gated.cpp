// The private op behind a gated MLP's activation in a CUDA graph.
#include "cuda/gated.h"

#include "torch/call.h"

namespace sfi::binding {
namespace {

void declare(Arguments& a, cuda::GatedParams& p) {
  a.input("gate", p.gate);
  a.input("up", p.up);
  a.real("linear", p.linear);
  a.real("cubic", p.cubic);
  a.output("out", p.out);
}

sfi_status gated_activation(const sfi_context* context, const cuda::GatedParams* p) {
  const sfi_tensor& out = p->out;
  const auto is_alike = [&](const sfi_tensor& x) {
    return x.ndim == 2 && x.dtype == out.dtype && x.stride[1] == 1 &&
           std::equal(x.shape, x.shape + 2, out.shape);
  };
  const bool is_float =
      out.dtype == SFI_FLOAT32 || out.dtype == SFI_BFLOAT16 || out.dtype == SFI_FLOAT16;
  if (context->backend != SFI_CUDA || !is_float || !is_alike(p->gate) || !is_alike(p->up))
    throw_refusal("gate and up must be CUDA matrices of floats, and like out");
  if (!is_alike(out) || (out.shape[1] | out.stride[0]) % 2 ||
      reinterpret_cast<uintptr_t>(out.data) % 8)
    throw_refusal("out must have an even width, and aligned rows");
  cuda::run(*context, *p);
  return SFI_OK;
}

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  define<cuda::GatedParams, declare, gated_activation>(m, "_gated_activation");
}

}  // namespace sfi::binding
