"""Trained models, ensembles of them, and their files."""

from mnistlm.models.ensemble import AnyModel, Ensemble
from mnistlm.models.model import Model
from mnistlm.models.serialization import MODEL_FILE, load_model, save_model

__all__ = ["MODEL_FILE", "AnyModel", "Ensemble", "Model", "load_model", "save_model"]
