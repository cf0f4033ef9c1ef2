"""A phase owns an objective. `NAME.py` trains it, and `NAME_settings.py` registers it without torch."""

from ..config.settings import Settings
from .finetune_settings import FinetuneSettings
from .polarity_settings import PolaritySettings
from .sentence_settings import SentenceSettings
from .word_settings import WordSettings

# `--phase all` runs them in this order.
PHASES: dict[str, type[Settings]] = {
    "word": WordSettings,
    "sentence": SentenceSettings,
    "polarity": PolaritySettings,
    "finetune": FinetuneSettings,
}
