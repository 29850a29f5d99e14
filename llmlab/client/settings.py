"""A request's settings, checked as for a local one, and then put in a server's words."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from llmlab.checks import check_count, check_names, check_type, some_of
from llmlab.engine.request import REQUEST_SETTINGS
from llmlab.errors import InputError, UnsupportedError
from llmlab.sampling.chain import Sampling
from llmlab.sampling.settings import SETTINGS
from llmlab.stopping import stop_strings
from llmlab.templates.messages import plain_data

RECORDED = {"n", "n_cmpl", "stream", "stop", "response_fields", "prompt", "messages"}
LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")  # as llama-server ranks them


@dataclass(frozen=True)
class Settings:
    given: Mapping[str, Any]  # only those that were set: the server has its own defaults
    extra: Mapping[str, Any]  # fields that go to the server as they are

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> "Settings":
        check_names("setting", settings, [*SETTINGS, *REQUEST_SETTINGS, "extra"])
        given = {name: value for name, value in settings.items() if value is not None}
        base, extra = given.pop("sampling", Sampling()), given.pop("extra", {})
        check_type("sampling", base, Sampling, "an llmlab.Sampling")
        check_type("extra", extra, Mapping, "a dict of the server's own fields")
        if taken := sorted(extra.keys() & RECORDED):
            raise InputError(
                f"extra cannot have {taken[0]}, since the run's record depends on that."
            )
        sampling = replace(base, **{name: given[name] for name in SETTINGS if name in given})
        changed = [name for name in SETTINGS if getattr(base, name) != getattr(Sampling, name)]
        # A whole Sampling also means its defaults for these, which servers disagree on.
        usual = ["temperature", "top_p"] if settings.get("sampling") else []
        names = [name for name in SETTINGS if name in {*given, *changed, *usual}]
        given |= {name: getattr(sampling, name) for name in names}
        if any(map(callable, sampling.samplers)):
            raise UnsupportedError("A sampler of your own cannot run on a server. Take it out.")
        for name in {"max_tokens", "id_slot"} & given.keys():
            check_count(name, given[name])
        if words := stop_strings(given.pop("stop", None)):
            given["stop"] = words
        if given.get("template_stops") is False:  # which is what a server does anyway
            del given["template_stops"]
        return cls(plain_data(given, "settings"), plain_data(extra, "extra"))

    def only(self, known: Collection[str], server: str) -> dict[str, Any]:
        """A server would ignore the others without a word."""
        if others := [name for name in self.given if name not in known]:
            raise UnsupportedError(
                f"{server} has no request field for {some_of(others)}. Leave that out, or give the "
                "server's own fields as extra={...}."
            )
        return dict(self.given)

    @property
    def limit(self) -> int | None:
        fields = {**self.given, **self.extra}
        limits = (fields[name] for name in LIMITS if isinstance(fields.get(name), int))
        return next((limit for limit in limits if limit >= 0), None)

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(self.given.get("stop", ()))

    def biases(self, ban: Any) -> list[tuple[int | str, Any]]:
        pairs = self.given.get("logit_bias", ())
        return [(key, ban if amount == -math.inf else amount) for key, amount in pairs]
