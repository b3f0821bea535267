"""The benchmark set, as recipe entries. Its shapes come from common models and from MIOpen's tests."""

from typing import Any

_FUNCTIONS = "opgen_runtime.functions"


def _case(op: str, shape: str, dtype: str, **others: Any) -> dict[str, Any]:
    return {"op": op, "shape": shape, "dtype": dtype, **others}


BENCHMARK = [
    _case("softmax", "16384x4096", "f32"),
    _case("softmax", "16384x4096", "bf16"),
    _case("softmax", "262144x256", "f16"),
    _case("softmax", "32x12x512x512", "f16"),
    _case("log_softmax", "4096x50257", "bf16"),
    _case("softmax", "2048x131072", "bf16"),
    _case("softmax", "32x128256", "f32"),
    _case("softmax", "16x21x513x513", "f32", axis=1),
    _case("log_softmax", "4194304x10", "f32"),
    _case("softmax_backward", "16384x4096", "bf16"),
    _case("log_softmax_backward", "2048x50257", "f32"),
    _case("prelu", "128x64x56x56", "f32"),
    _case("prelu", "128x64x112x112", "bf16", layout="nhwc"),
    _case("prelu_backward", "128x64x56x56", "f32"),
    _case("prelu_backward", "128x64x112x112", "bf16", layout="nhwc"),
    _case("prelu_backward", "64x64x112x112", "f16", weights="1"),
    _case("soft_margin_loss", "4x182403x91", "f16", reduction="none"),
    _case("soft_margin_loss", "4x182403x91", "f32", reduction="sum"),
    _case("soft_margin_loss", "256x4x8732", "f32", reduction="mean"),
    _case("soft_margin_loss_backward", "4x182403x91", "bf16", reduction="mean", dy=1.5),
    _case("soft_margin_loss", "32x80x870", "f32", reduction="none", strides="69600x1x80"),
    _case("soft_margin_loss", "64x3x80x80", "f32", reduction="mean", strides="1632000x544000x6800x85"),
    _case("argmax", "16x21x513x513", "f32", axis=1),
    _case("argmin", "64x21x230x333", "f16", axis=1),
    _case("max", "2x242991", "f32", axis=0),
    _case("argmax", "16384x4096", "f32"),
    _case("argmax", "32x128256", "f32"),
    _case("transform", "134217727", "f32", function=f"{_FUNCTIONS}:add_5"),
    _case("transform", "268435456", "s8", function=f"{_FUNCTIONS}:add_5"),
    _case("transform", "134217728", "bf16", function=f"{_FUNCTIONS}:add"),
    _case("transform", "134217728", "s16", function=f"{_FUNCTIONS}:add_5", out_dtype="s32"),
    _case("transform", "67108864", "bf16", function=f"{_FUNCTIONS}:silu_mul"),
]
