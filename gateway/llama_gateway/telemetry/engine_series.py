"""A copy of an engine's /metrics, which is served as the engine itself would serve it."""

import re
from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

_HEADERS = ("Process-Start-Time-Unix",)
# The engine averages these between two scrapes. Our own readings must not count as scrapes.
_RATES = ("llamacpp:prompt_tokens_seconds", "llamacpp:predicted_tokens_seconds")
_COUNTER = re.compile(r"^# TYPE (\S+) counter$", re.MULTILINE)


class EngineSeries:
    def __init__(self) -> None:
        self.families: list[Metric] = []
        self.headers: dict[str, str] = {}
        self._rates: dict[str, float] = {}  # These are of work that no scrape has shown yet.

    def read(self, page: bytes, headers: Mapping[str, str]) -> None:
        text = page.decode(errors="replace")
        families = list(text_string_to_metric_families(text))
        # The library adds _total to a counter that lacks it. A gauge can keep the engine's name.
        counters = set(_COUNTER.findall(text))
        own_names = [
            _gauge(each, each.samples[0].value)
            for each in families
            if each.name in counters and each.samples
        ]
        self.families = families + own_names
        self.headers = {name: headers[name] for name in _HEADERS if name in headers}
        for each in families:
            if each.name in _RATES and each.samples and each.samples[0].value > 0:
                self._rates[each.name] = each.samples[0].value

    def scrape(self) -> list[Metric]:
        rates, self._rates = self._rates, {}
        return [
            _gauge(each, rates.get(each.name, 0)) if each.name in _RATES else each
            for each in self.families
        ]


def _gauge(like: Metric, value: float) -> Metric:
    return GaugeMetricFamily(like.name, like.documentation, value)
