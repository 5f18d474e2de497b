"""The network summaries of a trained model, for `describe`."""

from mnistlm.models.ensemble import AnyModel
from mnistlm.models.quantized import QuantizedModel
from mnistlm.spec import Settings, apply_settings
from mnistlm.spec.summary import NetworkSummary, summarize_network


def summarize_members(model: AnyModel, settings: Settings | None = None) -> list[NetworkSummary]:
    """Return one summary per ensemble member, each with `settings` applied to its spec."""
    summaries = []
    for member in model.members:
        summary = summarize_network(apply_settings(member.net, settings or {}))
        summary["nonzero_parameters"] = member.nonzero_parameter_count
        summary["classes"] = member.classes
        if isinstance(member, QuantizedModel):
            summary["bits"] = member.quant_config.bits
        summaries.append(summary)
    return summaries
