"""The alert rules and the dashboard in ``examples/monitoring/``, as far as they need no daemon."""

import re

import pytest
import yaml

from saltext.hotpath._monitoring import metric_table
from tests.support.prometheus import EXAMPLES, PROJECT, alert_rules, dashboard_queries, promtool

pytestmark = pytest.mark.oldest_and_newest

METRICS = [
    metric for group in vars(metric_table).values() if isinstance(group, tuple) for metric in group
]


def test_promtool_accepts_the_rules_and_their_tests_pass():
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts_test.yml")


def test_each_rule_fires_in_a_test():
    tests = yaml.safe_load((EXAMPLES / "alerts_test.yml").read_text())["tests"]
    fired = re.findall(r'alertname="(\w+)"', str([test["promql_expr_test"] for test in tests]))
    assert set(fired) == {rule["alert"] for rule in alert_rules()}


def test_each_metric_that_they_name_is_declared():
    declared = {
        f"hotpath_{metric.name}{suffix}"
        for metric in METRICS
        for suffix in (("_bucket", "_sum", "_count") if metric.is_histogram else ("",))
    }
    expressions = " ".join(one["expr"] for one in (*alert_rules(), *dashboard_queries()))
    # A name is a word that is neither a function, nor a label, nor a keyword.
    bare = re.sub(r"\{.*?\}|\[.*?\]|\bby \(.*?\)|\w+\(", " ", expressions)
    names = set(re.findall(r"[a-z_]\w*", bare)) - {"and", "or", "unless", "bool", "sum"}
    assert len(names) > 30
    assert names - declared == set()


def test_the_manual_names_each_metric():
    manual = (PROJECT / "docs" / "monitoring.md").read_text()
    assert [metric.name for metric in METRICS if f"`hotpath_{metric.name}`" not in manual] == []
