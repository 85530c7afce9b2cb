"""Classifies the texts in a table, with a pretrained model from Hugging Face."""

from trainables.text_classifier.trainable import TextClassifier

__all__ = ["TextClassifier"]
