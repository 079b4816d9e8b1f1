"""Put together plain and speculative decoding from a pair of models."""

from mentored.gpu_impl.drafters.automatic import LONGEST, AutomaticDrafter
from mentored.gpu_impl.drafters.drafter import Drafter
from mentored.gpu_impl.drafters.lookup import LookupDrafter
from mentored.gpu_impl.drafters.model import ModelDrafter
from mentored.gpu_impl.loading.pair import Pair
from mentored.gpu_impl.methods.diversed import load_head
from mentored.gpu_impl.methods.speculative import Speculative, Weigher
from mentored.spec.rules import Rule


def plain(pair: Pair, rule: Rule, draft_length: int | None) -> Speculative:
    return Speculative(pair.target_runner(), None, rule, pair.execution)


def speculative(
    pair: Pair, rule: Rule, draft_length: int | None, weigher: Weigher | None = None
) -> Speculative:
    """A fixed length drafts from the given draft alone, unmodified; None uses every trick."""
    weigher = weigher or weigher_for(pair, rule)
    target, static, auto = pair.target_runner(), pair.execution.static, draft_length is None
    length = LONGEST if draft_length is None else draft_length
    lookup, model = LookupDrafter(target, length), None
    if pair.draft is not None:
        runner, vocabulary = pair.draft_runner(quantised=auto), target.info.vocabulary
        model = ModelDrafter(runner, vocabulary, length, static, hidden=weigher is not None)
    drafter: Drafter = model or lookup
    if auto:
        # Other rules can raise a looked-up token by any factor, which would make the text loop.
        copies = model is None or rule.name in ("lossless", "odds", "lenience")
        drafter = AutomaticDrafter(target.info, model, lookup if copies else None, static)
    return Speculative(target, drafter, rule, pair.execution, auto, weigher)


def weigher_for(pair: Pair, rule: Rule) -> Weigher | None:
    """The trained head that `rule` names, if it names one."""
    return None if rule.path is None else load_head(rule.path, pair)
