"""Bad arguments to the row ops are named, on every path alike."""

import pytest
import torch

from fusezoo import ops

X, V = torch.ones(4, 2), torch.ones(2)

CASES = [
    (ValueError, r"normalized_shape.*\(4, 2\), got \(4,\)", lambda: ops.layer_norm(X, 4)),
    (ValueError, "normalized_shape", lambda: ops.layer_norm(X, ())),
    (ValueError, "normalized_shape", lambda: ops.rms_norm(X, (1, 4, 2))),
    (TypeError, "normalized_shape", lambda: ops.layer_norm(X, "2")),
    (TypeError, "input must be float16.*int64", lambda: ops.layer_norm(X.long(), 2)),
    (TypeError, "input must be a Tensor, got list", lambda: ops.rms_norm([1.0], 1)),
    (TypeError, "input must be a dense", lambda: ops.layer_norm(X.to_sparse(), 2)),
    (ValueError, r"weight must have shape \(2,\), got \(4, 2\)", lambda: ops.layer_norm(X, 2, X)),
    (ValueError, "bias must be on.*cpu, got meta", lambda: ops.layer_norm(X, 2, V, V.to("meta"))),
    (ValueError, "eps.*at least 0, got -1", lambda: ops.layer_norm(X, 2, eps=-1)),
    (ValueError, "eps.*nan", lambda: ops.rms_norm(X, 2, eps=torch.nan)),
    (ValueError, "residual must have shape", lambda: ops.residual_bias(X, V)),
    (TypeError, "residual must be a Tensor", lambda: ops.residual_bias(X, None)),
    (ValueError, "bias must have shape", lambda: ops.residual_bias(X, X, X)),
    (ValueError, "alpha must hold one element", lambda: ops.residual_bias(X, X, alpha=V)),
    (TypeError, "alpha must be a number", lambda: ops.residual_bias(X, X, alpha="1")),
    (ValueError, "output must have shape", lambda: ops.residual_bias(X, X, output=V)),
    (TypeError, "output must have dtype", lambda: ops.residual_bias(X, X, output=X.half())),
    (ValueError, "kind must be 'layer' or 'rms'", lambda: ops.residual_norm(X, X, kind="batch")),
    (ValueError, "norm_bias must have shape", lambda: ops.residual_norm(X, X, norm_bias=X)),
    (ValueError, "at least one dimension", lambda: ops.residual_norm(V[0], V[0])),
    (ValueError, "p must be.*between 0 and 1", lambda: ops.residual_norm(X, X, p=2)),
    (ValueError, "p must be.*between 0 and 1", lambda: ops.dropout(X, -0.1, training=False)),
    (ValueError, "approximate must be", lambda: ops.bias_gelu(X, V, "fast")),
    (ValueError, "input must have a dimension", lambda: ops.bias_gelu(V[0], V)),
]


@pytest.mark.parametrize(("kind", "message", "call"), CASES)
def test_bad_argument(kind, message, call):
    with pytest.raises(kind, match=message):
        call()


def test_raw_kernels_refuse_what_would_overrun_a_buffer():
    with pytest.raises(RuntimeError, match="expected a tensor of 2 elements, got 1"):
        torch.ops.fusezoo.norm_forward(X, V[:1], None, 1, 0.0, 1e-5, False)
    with pytest.raises(RuntimeError, match="dtypes"):
        torch.ops.fusezoo.bias_gelu_backward(X.half(), X, None, False)
