"""Which site of the plan a call is.

A site is known by its module, op and settings, and by the sites that made its operands. Training
also runs code that the trace has not seen: noise before a layer, a skipped block, a second use of a
module for an auxiliary loss. If it calls an op with other inputs than the trace saw, the call is
matched to the most similar site. When the model's call ends, each site keeps its closest match.
The others are rejected as training-only calls, and from then on they run in float.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from qat.core.op import INDEX_TYPES, Call, is_real
from qat.core.plain import PLAIN_SITE
from qat.errors import QatError
from qat.graph.plain import is_plain_call, may_take_mask, read_by
from qat.graph.plan import CallSite, Plan, SiteKey
from qat.graph.trace import constant_kind
from qat.intercept.forward import describe
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import RANDOM, TensorTags, values_read

# How far a match's operands are from those in the plan.
_EXACT, _DETOUR, _OTHER_SETTINGS, _SOME_OPERANDS, _NO_OPERANDS = range(5)
_OTHER_WEIGHTS = 5  # added to any of those


class Tag(NamedTuple):
    site: int | None  # if it came straight from one
    origins: tuple[int, ...]  # the nearest sites upstream; none for noise and labels
    route: tuple[Any, ...] = ()  # the latest divergence from the plan
    divergences: int = 0
    is_loss: bool = False


class Match(NamedTuple):
    site: CallSite
    tag: Tag  # for the result
    distance: int
    key: tuple[Any, ...]  # the site's index and the tag's route
    is_guess: bool = False


class Matcher:
    """Follows one call. With `strict`, only exact matches count."""

    def __init__(self, plan: Plan, strict: bool) -> None:
        self.plan = plan
        self.strict = strict
        self.tags: TensorTags[Tag] = TensorTags()
        self.matches: dict[int, list[Match]] = {}
        self._unplanned: set[tuple[str, str]] = set()
        self._calls: dict[tuple[Any, ...], int] = {}

    def mark(self, tensor: Tensor, site: int | None) -> None:
        """Say which site an argument stands for. None marks the labels."""
        site = PLAIN_SITE if site is not None and self.plan.sites[site].node.is_plain else site
        self.tags.set(tensor, Tag(None, (), is_loss=True) if site is None else Tag(site, (site,)))

    def plain_tag(self, function: Any, args: Any, kwargs: Any, call: Call | None) -> Tag | None:
        """The tag for the call's result, if that is a plain value."""
        if not is_plain_call(function, args, kwargs, call, self._kind_of):
            return None
        found = [self.tags.get(x) for x in read_by(function, args, kwargs, call)]
        tags = [tag for tag in found if tag is not None]
        origins = sorted({origin for tag in tags for origin in tag.origins} | {PLAIN_SITE})
        if not any(tag.origins for tag in tags):  # noise
            return None
        return _furthest(tags)._replace(site=PLAIN_SITE, origins=tuple(origins))

    def _kind_of(self, x: Tensor) -> str:
        if (tag := self.tags.get(x)) is None:
            return "constant"
        if tag.site == PLAIN_SITE:
            return "plain"
        return "data" if tag.is_loss or is_real(x) else "integer"

    def inherit(self, result: Tensor, operand: Tensor) -> None:
        tag = self.tags.get(operand)
        if tag is not None:
            self.tags.set(result, tag)

    def follow(
        self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any, path: str
    ) -> None:
        """Note an op that is not covered."""
        if function in RANDOM:
            for tensor in tensors_in(result):
                self.tags.set(tensor, Tag(None, ()))
            return
        results = [args[0]] if function is Tensor.__setitem__ else tensors_in(result)
        if results:
            name = getattr(function, "__name__", "")
            self.diverge(values_read(function, args, kwargs), results, path, name)

    def diverge(self, operands: list[Tensor], results: list[Tensor], path: str, name: str) -> None:
        """Note an op that is not a site."""
        tags = [tag for tag in map(self.tags.get, operands) if tag is not None]
        read = [x for x in operands if self.tags.get(x) is not None]
        is_mask = results[0].dtype not in INDEX_TYPES and not any(map(is_real, read))
        if is_mask and not any(tag.is_loss for tag in tags):
            return  # to the plan, a mask made from token numbers is a constant
        if tags:
            tag = _divergence(tags, path, name)
            for result in results:
                self.tags.set(result, tag)

    def which_are_data(self, function: Any, tensors: Sequence[Tensor]) -> list[bool]:
        """Which are real and depend on the input. In a loss, none counts."""
        tags = [self.tags.get(x) for x in tensors]
        is_loss = any(tag is not None and tag.is_loss for tag in tags)
        if may_take_mask(function):
            tags = [None if tag and tag.site == PLAIN_SITE else tag for tag in tags]
        return [
            not is_loss and tag is not None and bool(tag.origins) and is_real(x)
            for x, tag in zip(tensors, tags, strict=True)
        ]

    def match(self, call: Call, path: str) -> Match | None:
        found: list[Tag | None] = []
        operands: list[int | str] = []
        path_taken = None
        for x in call.operands:
            found.append(tag := self.tags.get(x))
            if tag is None:
                operands.append(constant_kind(x))
                continue
            if tag.is_loss or not tag.origins:
                return None
            operands.append(-1 if tag.site is None else tag.site)
            if path_taken is None or tag.divergences > path_taken.divergences:
                path_taken = tag
        if path_taken is None:
            return None
        key = path, call.op.name, call.op.static_settings(call.settings), tuple(operands)
        if (sites := self.plan.by_key.get(key)) is not None:
            match = self._exact(sites, path_taken)
        else:
            self._unplanned.add(key[:2])
            match = None if self.strict else self._nearest(key, found, bool(call.parameters))
        if match is None:
            return None
        site = match.site
        if call.parameters and site.first and not self.strict and _has_other_weights(call, site):
            divergences = match.tag.divergences + 1
            tag = match.tag._replace(route=(*key[:2], divergences), divergences=divergences)
            distance = match.distance + _OTHER_WEIGHTS
            match = Match(site, tag, distance, (site.index, tag.route), match.is_guess)
        self.matches.setdefault(site.index, []).append(match)
        return match

    def divergences(self) -> set[Any]:
        """The sites that the call has not met, and the places of its ops that the plan lacks."""
        missed = [site for site in self.plan.modules[""].sites if site not in self.matches]
        return {*missed, *self._unplanned}

    def unplanned_paths(self) -> list[str]:
        """The modules that ran an op which the plan lacks."""
        return sorted({path for path, _ in self._unplanned})

    def with_other_settings(self) -> set[str]:
        """The ranges of ops that ran only with other settings than planned, such as a factor."""
        nodes = [
            matches[0].site.node
            for matches in self.matches.values()
            if matches[0].distance == _OTHER_SETTINGS and len(matches) == 1
        ]
        return {node.observes for node in nodes if node.observes}

    def with_adapters(self) -> list[str]:
        """The modules that used the planned weights, and others beside them."""
        return [
            matches[0].site.key[0]
            for matches in self.matches.values()
            if len(matches) > 1 and len({m.distance >= _OTHER_WEIGHTS for m in matches}) > 1
        ]

    def _exact(self, sites: Sequence[CallSite | None], path_taken: Tag) -> Match | None:
        site, route = sites[0], path_taken.route
        if len(sites) > 1:
            live = [each for each in sites if each is not None]
            key = live[0].key  # calls that differ only in their masks take turns too
            turn = self._calls.get((key, route), 0)
            self._calls[key, route] = turn + 1
            site = sites[turn] if turn < len(sites) else live[-1]
        if site is None:
            return None
        tag = Tag(site.index, (site.index,), route, path_taken.divergences)
        return Match(site, tag, _EXACT, (site.index, route))

    def _nearest(self, key: SiteKey, found: list[Tag | None], has_weights: bool) -> Match | None:
        ranked = []
        for site in self.plan.by_place.get(key[:2], ()):
            distance = _distance(site.key, key, found)
            # Without weights, nothing but its operands says that an op is the planned one.
            if distance is not None and (has_weights or distance < _NO_OPERANDS):
                # After a skipped block, the operand that was made last tells the site.
                pairs = zip(site.key[3], found, strict=True)
                latest = max(
                    [-1, *(int(made) for made, tag in pairs if tag and made in tag.origins)]
                )
                ranked.append((distance, -latest, site.index in self.matches, site.index))
        if not ranked:
            return None
        ranked.sort()
        distance, *_, index = ranked[0]
        tied = [self.plan.sites[each[3]] for each in ranked[1:] if each[:3] == ranked[0][:3]]
        # The turns of a loop come in the order that they were traced in.
        is_guess = any(_code_of(site) != _code_of(self.plan.sites[index]) for site in tied)
        tags = [tag for tag in found if tag is not None]
        if distance == _DETOUR:
            path_taken = _furthest(tags)
            tag = Tag(index, (index,), path_taken.route, path_taken.divergences)
        else:  # this may be no site at all, so what follows must still find the true origins
            path_taken = _divergence(tags, *key[:2])
            tag = Tag(None, (index, *path_taken.origins), path_taken.route, path_taken.divergences)
        return Match(self.plan.sites[index], tag, distance, (index, tag.route), is_guess)

    def rejected(self) -> list[tuple[Any, ...]]:
        """The keys of the matches for which the same site has a closer one."""
        rejected = []
        for matches in self.matches.values():
            if len(matches) == 1 and not matches[0].is_guess:
                continue
            best = min([(match.distance, match.tag.divergences) for match in matches])
            closest = [c for c in matches if (c.distance, c.tag.divergences) == best]
            if any(c.is_guess or c.key != closest[0].key for c in closest):
                if (planned := closest[0].site.node.op) and planned.only_copies:
                    continue  # it changes no value, so each may stand for the site
                path, op, *_ = closest[0].site.key
                raise QatError(
                    f"cannot tell which call of {op} in {describe(path)} is the one that eval() "
                    "makes: training reaches it in several ways, none of them as in eval(). Give "
                    "the training-only use a module of its own; it may share the parameters."
                )
            rejected += [match.key for match in matches if match.key != closest[0].key]
        return rejected

    def kept_to(self, sites: Sequence[int], result: Any) -> bool:
        """Whether the call met all of `sites`, and returned only their results and losses."""
        for tensor in tensors_in(result):
            tag = self.tags.get(tensor)
            if tag is not None and not tag.is_loss and tag.site is None:
                return False
        return all(site in self.matches for site in sites)


def _has_other_weights(call: Call, site: CallSite) -> bool:
    """Whether they differ in shape from the site's, as those of an adapter do."""
    weight = call.parameters[0]
    return weight is not None and tuple(weight.shape) != site.node.traced[0].weight_shape


def _code_of(site: CallSite) -> Any:
    return site.node.traced[0].stack


def _furthest(tags: list[Tag]) -> Tag:
    furthest = tags[0]
    for tag in tags:
        furthest = tag if tag.divergences > furthest.divergences else furthest
    return furthest


def _divergence(tags: list[Tag], path: str, name: str) -> Tag:
    origins = tuple(sorted({origin for tag in tags for origin in tag.origins}))
    divergences = _furthest(tags).divergences + 1
    is_loss = any(tag.is_loss for tag in tags)
    return Tag(None, origins, (path, name, origins, divergences), divergences, is_loss)


def _distance(planned: SiteKey, actual: SiteKey, found: list[Tag | None]) -> int | None:
    if len(planned[3]) != len(found):
        return None
    hits = []
    for expected, tag in zip(planned[3], found, strict=True):
        if isinstance(expected, str) and tag is not None and tag.site == PLAIN_SITE:
            continue  # a mask
        if isinstance(expected, str) != (tag is None):
            return None
        if tag is not None:
            hits.append(expected in tag.origins)
    if all(hits):
        return _DETOUR if planned[2] == actual[2] else _OTHER_SETTINGS
    return _SOME_OPERANDS if any(hits) else _NO_OPERANDS
