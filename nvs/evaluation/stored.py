"""This name has moved."""

from nvs.evaluation.report import remove_outdated_scores as remove_outdated_scores
