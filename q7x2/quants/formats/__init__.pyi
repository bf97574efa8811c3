from . import foreign as foreign
from .ggml import GGUF_FORMATS as GGUF_FORMATS
from .registry import get_format as get_format
