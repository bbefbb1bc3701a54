// The private op behind a patched model's linear layers on the CPU.
#include "cpu/linear.h"

#include "torch/call.h"

namespace sfi::binding {
namespace {

using torch::headeronly::ScalarType;

void require(bool holds, const char* message) {
  if (!holds) throw_refusal(message);
}

int32_t dtype_of(const Tensor& x) {
  const ScalarType type = x.scalar_type();
  if (type == ScalarType::Float) return SFI_FLOAT32;
  if (type == ScalarType::BFloat16) return SFI_BFLOAT16;
  require(type == ScalarType::Half, "x must be float32, bfloat16 or float16");
  return SFI_FLOAT16;
}

const char* data_of(const Tensor& tensor, ScalarType type, int64_t count, const char* message) {
  require(tensor.is_cpu() && tensor.scalar_type() == type && tensor.numel() == count &&
              tensor.is_contiguous(),
          message);
  return static_cast<const char*>(tensor.data_ptr());
}

Tensor linear(Tensor x, Tensor weight, std::optional<Tensor> bias, std::optional<Tensor> scale,
              bool is_dynamic) {
  require(x.is_cpu() && x.dim() > 0 && x.numel() > 0, "x must be on the CPU, and not empty");
  std::vector<int64_t> shape = x.sizes().vec();
  require(weight.dim() == 2 && weight.size(1) == shape.back(),
          "weight must be [out_features, in_features], with the in_features of x");
  require(x.numel() / shape.back() <= INT32_MAX, "x has too many rows");
  if (!x.is_contiguous()) x = torch::stable::contiguous(x);

  const ScalarType type = x.scalar_type();
  cpu::Linear p{};
  require(scale || !is_dynamic, "scale must be given, with int8 weights, if x is to be rounded");
  p.weights = cpu::weight_format(scale.has_value(), is_dynamic);
  p.dtype = dtype_of(x), p.in_features = shape.back(), p.out_features = weight.size(0);
  p.rows = static_cast<int32_t>(x.numel() / p.in_features);
  p.x = static_cast<const char*>(x.data_ptr());
  p.weight = data_of(weight, scale ? ScalarType::Char : type, weight.numel(),
                     "weight must be contiguous, on the CPU, and like x or int8 with a scale");
  if (bias) {
    p.bias = data_of(*bias, type, p.out_features,
                     "bias must be contiguous, on the CPU, like x, and one for each output");
  }
  if (scale) {
    p.scale = reinterpret_cast<const float*>(
        data_of(*scale, ScalarType::Float, p.out_features,
                "scale must be contiguous, on the CPU, float32, and one for each output"));
  }

  shape.back() = p.out_features;
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t i = shape.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * shape[i];
  Tensor out = empty_like(x, shape.size(), shape.data(), strides.data());
  p.out = static_cast<char*>(out.data_ptr());
  cpu::linear(torch_threads(), &p, 1);
  return out;
}

}  // namespace

SFI_LIBRARY_FRAGMENT(SFI_OPS_NAMESPACE, m) {
  m.def(
      "_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? scale, bool is_dynamic=False) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sfi_cuda, CompositeExplicitAutograd, m) {
  m.impl("_linear", TORCH_BOX(&linear));
}

}  // namespace sfi::binding
