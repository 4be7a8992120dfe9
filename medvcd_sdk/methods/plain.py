from dataclasses import dataclass

from medvcd_sdk.plugin.method import Method, Need


@dataclass(frozen=True, kw_only=True)
class Plain(Method):
    """The model's own decoding."""

    name = "plain"

    @property
    def accepts_drafts(self) -> bool:
        return not self.defines("score")

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset()
