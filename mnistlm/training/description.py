"""`describe`: the networks of a saved model, or the one that a spec would train.

Models and datasets are imported only when needed, so that describing a spec starts quickly.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnistlm.spec import Net, Settings, SpecSource, apply_settings, is_preset, load_net
from mnistlm.spec.arguments import build_settings, normalize_spec
from mnistlm.spec.input_coverage import find_unused_pixels
from mnistlm.spec.loader import find_spec_file, read_spec_text, spec_to_toml
from mnistlm.spec.summary import NetworkSummary, merge_member_summaries, summarize_network
from mnistlm.utils.diagnostics import log_diagnostics
from mnistlm.utils.paths import is_path

if TYPE_CHECKING:
    from mnistlm.datasets import Data

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class NetworkDescription:
    """The layers, shapes and counts of one network, or of each member of an ensemble.

    Attributes:
        networks: One for each member.
        summaries: The shapes and counts of each of `networks`.
        spec_path: The spec file, if the network is exactly as that file describes it.
        model_path: The model file, if the networks are a saved model's.
    """

    networks: list[Net]
    summaries: list[NetworkSummary]
    spec_path: Path | None = None
    model_path: Path | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the values of `describe --json`."""
        return merge_member_summaries(self.summaries)

    def to_toml(self) -> str:
        """Return the first network's spec. An unchanged spec file keeps its comments."""
        if self.spec_path:
            return read_spec_text(self.spec_path)
        return spec_to_toml(self.networks[0].spec, wiring_path=self.model_path)

    def __repr__(self) -> str:
        values = self.to_json()
        layer_count = len(values["layers"])
        return f"NetworkDescription({layer_count} layers, {values['parameters']:,} parameters)"


def describe(
    target: SpecSource = "default",
    *,
    data: "Data" = None,
    settings: Settings | None = None,
    **options: Any,
) -> NetworkDescription:
    """Return the layers, shapes and counts of a preset, a spec, a run directory or a model file.

    With `data`, or the data options `images` or `labels`, a preset is described as `train` would
    adapt it. Input pixels that no output depends on are logged as a warning.
    """
    settings = build_settings(settings)
    if is_path(target) and not is_preset(target) and _is_model_path(Path(target)):
        description = _describe_model(Path(target), settings)
    elif data is not None or _has_data_path(options):
        net = _adapt_network(normalize_spec(target), settings, data, options)
        description = NetworkDescription([net], [summarize_network(net)])
    else:
        net = load_net(normalize_spec(target), settings)
        spec_path = find_spec_file(target) if is_path(target) and not settings else None
        description = NetworkDescription([net], [summarize_network(net)], spec_path=spec_path)
    log_diagnostics(logger, filter(None, map(find_unused_pixels, description.networks)))
    return description


def _is_model_path(path: Path) -> bool:
    return path.is_dir() or path.suffix == ".safetensors"


def _has_data_path(options: Mapping[str, Any]) -> bool:
    """Validate the data options, and return whether they name a dataset."""
    if all(value is None for value in options.values()):
        return False
    from mnistlm.datasets import DataOptions

    return DataOptions.from_keywords(options).resolve_data(None) is not None


def _describe_model(path: Path, settings: Settings) -> NetworkDescription:
    from mnistlm.models.serialization import find_model_file, load_model
    from mnistlm.models.summary import summarize_members

    model = load_model(path)
    networks = [apply_settings(member.net, settings) for member in model.members]
    summaries = summarize_members(model, settings)
    return NetworkDescription(networks, summaries, model_path=find_model_file(path).resolve())


def _adapt_network(
    spec: SpecSource, settings: Settings, data: "Data", options: Mapping[str, Any]
) -> Net:
    """Return the network that `train` would build for this dataset."""
    from mnistlm.datasets import DataOptions, load_dataset
    from mnistlm.training.config import SpecResolver, resolve_config
    from mnistlm.training.run_summary import log_config_changes
    from mnistlm.utils.cpu import resolve_thread_count

    resolver = SpecResolver(spec, settings)
    data_options = DataOptions.from_keywords(options)
    constraints = resolver.get_input_constraints()
    dataset = load_dataset(data_options.resolve_data(data), constraints, data_options)
    config = resolve_config(resolver, dataset, resolve_thread_count(None))
    log_config_changes(config)
    return config.net
