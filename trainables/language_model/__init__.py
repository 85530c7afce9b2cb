"""A causal language model on streamed text or tokens: a small GPT, or one from Hugging Face."""

from trainables.language_model.trainable import LanguageModel

__all__ = ["LanguageModel"]
