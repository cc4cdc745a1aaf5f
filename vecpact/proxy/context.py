"""What the guards of writes and of queries share."""

from collections import Counter
from dataclasses import dataclass, field

from vecpact.contract.errors import ContractMismatch, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.index.validation import find_contract
from vecpact.proxy.caller import FINGERPRINT_HEADER, Caller
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.models import ModelPool
from vecpact.proxy.options import ProxyOptions
from vecpact.proxy.upstream import Upstream
from vecpact.proxy.view_cache import ViewCache


@dataclass
class GuardCounters:
    """Totals since the proxy started.

    Attributes:
        written_points: The points whose guarded vector was accepted.
        embedded_texts: The texts that were embedded for writes and queries.
        refusals: The requests that failed in the proxy, by the name of the error's class.
    """

    written_points: int = 0
    embedded_texts: int = 0
    refusals: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class GuardContext:
    """The services of one proxy."""

    upstream: Upstream
    views: ViewCache
    models: ModelPool
    options: ProxyOptions
    counters: GuardCounters

    def find_declared_contract(self, caller: Caller, view: CollectionView) -> Contract | None:
        """Return the contract that the request's header declares, or else the one that the operator assumes.

        Raises:
            ContractMismatch: If the collection does not accept the contract in the header.
        """
        state = view.require_state()
        if caller.fingerprint is None:
            fingerprint = self.options.assumed_fingerprint
            return None if fingerprint is None else find_contract(state, fingerprint)

        contract = find_contract(state, caller.fingerprint)
        if contract is None:
            raise ContractMismatch(
                f"the header {FINGERPRINT_HEADER} is {format_value(caller.fingerprint)}, but the collection "
                f"{format_value(view.name)} expects {state.active.contract.fingerprint}. Use the model and settings "
                "that the collection is pinned to."
            )
        return contract
