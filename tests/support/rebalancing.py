"""Rebalancing a float32 GGUF with random scales, which needs no run of the model."""

import numpy as np

from q7x2.calibration.rebalancing import Rebalancing
from q7x2.calibration.scales import Gains, with_scales
from tests.support.families import bound
from tests.support.rewriting import rewritten_gguf


def random_scales(tensors, links):
    random = np.random.default_rng(0)

    def scales_of(link):
        reader = tensors[f"{link.readers[0]}.weight"]
        count = reader.shape[0] if link.readers[0].endswith("ffn_down_exps") else 1
        return random.uniform(0.4, 2.5, (count, link.shape[0] * link.shape[2])).astype("f4")

    return list(map(scales_of, links))


def randomly_rebalanced(source, target):
    """The file has no mark, so it shares compiled programs with its source."""
    bindings = bound(source)
    rebalancing = Rebalancing(bindings.spec, bindings.tensors)
    scales = random_scales(bindings.tensors, rebalancing.links)
    gains = Gains.of(bindings.tensors, rebalancing.links, scales)
    assert all(x.shape == bindings.tensors[k].shape[:-1] for k, x in gains.of_gradients.items())
    assert all(x.shape[-1] == bindings.tensors[k].shape[-1] for k, x in gains.of_inputs.items())
    tensors = with_scales(rebalancing.rotated(bindings.tensors), rebalancing.links, scales)

    def change(metadata, arrays):
        new = {name: each.floats().reshape(arrays[name].shape) for name, each in tensors.items()}
        assert sum(not np.allclose(new[name], arrays[name]) for name in new) >= len(scales) > 0
        arrays |= {name: x for name, x in new.items() if arrays[name].dtype != np.int32}

    return rewritten_gguf(source, target, change)
