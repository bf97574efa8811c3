"""One table for each kind of tower."""

from q7x2.models.vision.gemma4 import GEMMA4
from q7x2.models.vision.qwen35 import QWEN35
from q7x2.models.vision.smolvlm import SMOLVLM

TOWER_FAMILIES = (SMOLVLM, QWEN35, GEMMA4)
