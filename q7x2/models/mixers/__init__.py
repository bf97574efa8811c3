"""Mixers: the part of a layer through which tokens see one another. Each computes one spec."""

from q7x2.errors import ArgumentError
from q7x2.models.mixers.attention import AttentionMixer, LatentAttentionMixer
from q7x2.models.mixers.base import Mixer
from q7x2.models.mixers.delta_rule import DeltaRuleMixer, KimiDeltaRuleMixer
from q7x2.models.mixers.mamba2 import Mamba2Mixer
from q7x2.models.mixers.none import ZeroMixer
from q7x2.models.mixers.recurrent import ShortConvolutionMixer
from q7x2.models.mixers.sparse_attention import (
    CompressedAttentionMixer,
    IndexedAttentionMixer,
    IndexedLatentAttentionMixer,
)
from q7x2.models.spec import (
    Attention,
    CompressedAttention,
    DeltaRule,
    KimiDeltaRule,
    LatentAttention,
    Mamba2,
    MixerSpec,
    NoMixer,
    ShortConvolution,
)

MIXERS: dict[type, type[Mixer]] = {
    Attention: AttentionMixer,
    DeltaRule: DeltaRuleMixer,
    KimiDeltaRule: KimiDeltaRuleMixer,
    CompressedAttention: CompressedAttentionMixer,
    LatentAttention: LatentAttentionMixer,
    Mamba2: Mamba2Mixer,
    NoMixer: ZeroMixer,
    ShortConvolution: ShortConvolutionMixer,
}
_INDEXED: dict[type, type[Mixer]] = {
    Attention: IndexedAttentionMixer,
    LatentAttention: IndexedLatentAttentionMixer,
}


def mixer_for(spec: MixerSpec) -> Mixer:
    for spec_type, mixer_type in MIXERS.items():
        if isinstance(spec, spec_type):
            return (_INDEXED.get(spec_type, mixer_type) if spec.indexer else mixer_type)(spec)
    known = " or ".join(spec_type.__name__ for spec_type in MIXERS)
    raise ArgumentError(f"A layer's mixer must be {known}, not {type(spec).__name__}.")
