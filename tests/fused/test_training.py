"""A two-layer MLP trains in FP8 under delayed scaling, with every call checked as it happens."""

from collections import Counter

import torch

from bitparity.conformance import assert_matches

BATCH, WIDTH, HIDDEN, STEPS = 32, 32, 64, 20
FORWARD, BACKWARD = ("normed", "first", "hidden", "second"), ("output", "slope")
GRADIENT = {"format": "e5m2"}
PLAIN_GEMM = {"accumulation": "float32.in_order", "scale_order": "product"}


class Mlp:
    """LayerNorm, a linear layer, GELU, and another linear layer, with float32 master weights."""

    def __init__(self, in_tree, device):
        self.in_tree, self.calls = in_tree, Counter()
        generator = torch.Generator().manual_seed(0)
        weights = {
            "gamma": torch.ones(WIDTH),
            "beta": torch.zeros(WIDTH),
            "first": torch.randn(HIDDEN, WIDTH, generator=generator) / WIDTH**0.5,
            "first_bias": torch.zeros(HIDDEN),
            "second": torch.randn(WIDTH, HIDDEN, generator=generator) / HIDDEN**0.5,
            "second_bias": torch.zeros(WIDTH),
        }
        self.weights = {name: weight.to(device) for name, weight in weights.items()}
        self.states = {
            names: [
                torch.zeros(4, len(names), device=device),
                torch.ones(len(names), device=device),
            ]
            for names in (FORWARD, BACKWARD)
        }

    def checked(self, contract, *inputs, **options):
        # Copies, since amax is updated in place.
        outputs = self.in_tree(contract, **options)(*(each.clone() for each in inputs))
        assert_matches(contract, inputs, outputs, **options)
        self.calls[contract] += 1
        return outputs

    def to_fp8(self, tensor, op, *inputs):
        names = FORWARD if tensor in FORWARD else BACKWARD
        (history, scales), column = self.states[names], names.index(tensor)
        options = GRADIENT if names is BACKWARD else {}
        *outputs, amax, scale_inv = self.checked(
            f"fused/{op}", *inputs, scales[column], history[0, column], **options
        )
        history[0, column] = amax
        return *outputs, scale_inv

    def product(self, a, a_scale, b, b_scale, **options):
        a = a.view(torch.float8_e5m2 if options else torch.float8_e4m3fn)
        inputs = a, b.view(torch.float8_e4m3fn), a_scale, b_scale
        return self.checked("gemm/fp8", *inputs, **PLAIN_GEMM, **options)["d"]

    def step(self, x, wanted):
        w = {name: weight.bfloat16() for name, weight in self.weights.items()}
        normed, mu, rsigma, of_normed = self.to_fp8("normed", "layernorm", x, w["gamma"], w["beta"])
        first, first_t, of_first = self.to_fp8("first", "cast_transpose", w["first"])
        second, second_t, of_second = self.to_fp8("second", "cast_transpose", w["second"])
        z = (self.product(normed, of_normed, first, of_first) + w["first_bias"]).bfloat16()
        hidden, of_hidden = self.to_fp8("hidden", "gelu", z)
        error = self.product(hidden, of_hidden, second, of_second) + w["second_bias"] - wanted

        grads, e5m2 = {}, {"a_format": "e5m2", "b_format": "e4m3fn"}
        dy = (error / BATCH).bfloat16()
        dy, dy_t, grads["second_bias"], of_dy = self.to_fp8("output", "cast_transpose_dbias", dy)
        hidden_t, normed_t = (self.checked("fused/transpose", each) for each in (hidden, normed))
        grads["second"] = self.product(dy_t, of_dy, hidden_t, of_hidden, **e5m2)
        dh = self.product(dy, of_dy, second_t, of_second, **e5m2).bfloat16()
        dz, dz_t, grads["first_bias"], of_dz = self.to_fp8(
            "slope", "cast_transpose_dbias_dgelu", dh, z
        )
        grads["first"] = self.product(dz_t, of_dz, normed_t, of_normed, **e5m2)
        dn = self.product(dz, of_dz, first_t, of_first, **e5m2).bfloat16()
        _, grads["gamma"], grads["beta"] = self.checked(
            "fused/layernorm_backward", dn, x, mu, rsigma, w["gamma"]
        )

        for name, gradient in grads.items():
            self.weights[name] -= 0.3 * gradient
        for names, options in ((FORWARD, {}), (BACKWARD, GRADIENT)):
            self.states[names] = self.checked("scale/delayed.te", *self.states[names], **options)[
                :2
            ]
        return float(error.square().mean())


def test_twenty_steps_lower_the_loss_and_every_call_conforms(in_tree, target):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(BATCH, WIDTH, generator=generator).bfloat16().to(target.device)
    mlp = Mlp(in_tree, target.device)
    losses = [mlp.step(x, x.float().roll(1, 1).tanh()) for _ in range(STEPS)]
    assert losses[-1] < losses[0] / 4
    assert sum(mlp.calls.values()) == 17 * STEPS
    assert all((scales > 10).all() for _, scales in mlp.states.values())
