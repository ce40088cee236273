"""Reads the status, the findings and the metrics from outside a daemon, as a command does."""

from prometheus_client.parser import text_string_to_metric_families

from saltext.hotpath._monitoring import doctor, report


def status(node):
    return report.status(node.opts)


def findings(opts, check, pillar=None):
    """Return the findings of one kind. Others may come and go with the machine's load."""
    return [
        finding
        for finding in doctor.examine(opts, pillar or {})["findings"]
        if finding["check"] == check
    ]


def samples(text):
    """Return ``{name: [sample, ...]}``, as Prometheus's client reads `text`."""
    found = {}
    for family in text_string_to_metric_families(text):
        assert family.documentation
        suffix = family.samples[0].name.rpartition("_")[2]
        assert family.type == {"total": "counter", "bucket": "histogram"}.get(suffix, "gauge")
        for sample in family.samples:
            found.setdefault(sample.name, []).append(sample)
    return found
