"""The papers that claims come from."""

from typing import NamedTuple

from mentored.proofs_checks.claim import OURS


class Paper(NamedTuple):
    name: str  # how a claim's source starts
    about: str
    arxiv: str

    @property
    def url(self) -> str:
        return f"https://arxiv.org/abs/{self.arxiv}"


MENTORED = Paper("Mentored Decoding", "Tran-Thien and Nock", "2609.30474v1")
PAPERS = (
    MENTORED,
    Paper("DIVERSED", "Wang et al.", "2604.07622v1"),
    Paper("SMC-SD", "Emara et al.", "2604.15672v1"),
    Paper("Saguaro", "Kumar, Dao and May", "2603.03251"),
    Paper("Leviathan et al.", "speculative decoding", "2211.17192"),
    Paper("Chen et al.", "speculative sampling", "2302.01318"),
    Paper("Sun et al.", "block verification", "2403.10444"),
    Paper("Agapiou et al.", "importance sampling", "1511.06196"),
)


def paper_of(source: str) -> Paper | None:
    """A source that names no paper, as "Theorem 3.4", is Mentored Decoding's."""
    if source.startswith(OURS):
        return None
    return next((paper for paper in PAPERS if source.startswith(paper.name)), MENTORED)
