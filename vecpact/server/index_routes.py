"""Routes that write to and search an index, with the same checks as the Python API."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from fastapi import APIRouter, Response

from vecpact.contract.diff import Difference
from vecpact.contract.errors import ContractMismatch, UndeclaredContractError, format_value
from vecpact.contract.fingerprint import CONTRACT_FIELDS, Contract
from vecpact.data.documents import Document
from vecpact.index.index import Index
from vecpact.index.ingest.report import IngestReport
from vecpact.index.search import Hit
from vecpact.index.validation import list_source_contracts
from vecpact.server.embedding_inputs import parse_media
from vecpact.server.errors import ApiError
from vecpact.server.responses import build_json_response
from vecpact.server.schemas import (
    ContractFields,
    DeleteDocumentsRequest,
    DocumentInput,
    SearchRequest,
    UpsertDocumentsRequest,
    UpsertVectorsRequest,
)


def create_index_router(index: Index, served_contracts: Sequence[Contract]) -> APIRouter:
    """Return the router for /v1/documents, /v1/documents/delete, /v1/vectors, /v1/search and /v1/index.

    Args:
        index: The open index.
        served_contracts: The contracts of the server's models, which a client can also name by their fingerprints.
    """
    routes = _IndexRoutes(index, served_contracts)
    router = APIRouter(prefix="/v1")
    router.add_api_route("/documents", routes.upsert_documents, methods=["POST"])
    router.add_api_route("/documents/delete", routes.delete_documents, methods=["POST"])
    router.add_api_route("/vectors", routes.upsert_vectors, methods=["POST"])
    router.add_api_route("/search", routes.search_documents, methods=["POST"])
    router.add_api_route("/index", routes.describe_index, methods=["GET"])
    return router


class _IndexRoutes:
    """The handlers of the index routes. FastAPI runs those that are not coroutines in its thread pool."""

    def __init__(self, index: Index, served_contracts: Sequence[Contract]) -> None:
        self._index = index
        self._served_contracts = served_contracts
        # The index runs one write at a time. While writes wait in this executor, they occupy no thread of a search.
        self._write_executor = ThreadPoolExecutor(max_workers=1)

    async def upsert_documents(self, request: UpsertDocumentsRequest) -> Response:
        """Embed and store documents. A document that has not changed is not embedded again."""
        if len({document.id for document in request.documents}) < len(request.documents):
            raise ApiError(
                "two documents have the same id. Give each document a unique id. Nothing was stored.", param="documents"
            )

        report = await self._run_write(self._add_documents, request)
        counts = report.to_json()
        del counts["problems"]
        return build_json_response({**counts, "fingerprint": await self._fetch_fingerprint()})

    async def delete_documents(self, request: DeleteDocumentsRequest) -> Response:
        """Remove documents by id."""
        deleted_count = await self._run_write(self._index.delete, request.ids)
        return build_json_response({"deleted": deleted_count})

    async def upsert_vectors(self, request: UpsertVectorsRequest) -> Response:
        """Store vectors that the client computed. A mismatched contract gives 409, and an invalid vector 422."""
        await self._run_write(self._add_vectors, request)
        return build_json_response({"stored": len(request.ids), "fingerprint": await self._fetch_fingerprint()})

    def search_documents(self, request: SearchRequest) -> Response:
        """Find the documents that are most similar to a query or a vector."""
        if (request.query is None) == (request.vector is None):
            raise ApiError(
                "send exactly one of query and vector. An untagged vector also requires fingerprint or contract.",
                param="query",
            )
        contract = self._resolve_contract(request)
        if request.query is None:
            with _explain_undeclared_contract():
                hits = self._index.search_vector(request.vector, contract=contract, k=request.k, where=request.where)
            return self._build_search_response(hits, is_truncated=False)

        if contract is not None:
            self._index.check_contract(contract)
        media = parse_media(request.query, request.modality, self._index.embedder)
        hits = self._index.search(media or request.query, request.k, request.where)
        if media:
            return self._build_search_response(hits, is_truncated=False)
        tokenized_query = self._index.embedder.preprocessor.tokenize([request.query], "query")[0]
        return self._build_search_response(hits, is_truncated=tokenized_query.is_truncated)

    def describe_index(self) -> Response:
        """Return the index's contract and its number of documents."""
        contract = self._index.contract
        return build_json_response(
            {"fingerprint": contract.fingerprint, "contract": contract.to_json(), "documents": self._index.count()}
        )

    async def _run_write[Argument, Result](self, write: Callable[[Argument], Result], argument: Argument) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._write_executor, write, argument)

    async def _fetch_fingerprint(self) -> str:
        """Read the active fingerprint in a thread, because that can send a request to the Qdrant server."""
        return await asyncio.to_thread(lambda: self._index.contract.fingerprint)

    def _add_documents(self, request: UpsertDocumentsRequest) -> IngestReport:
        return self._index.add([self._build_document(document) for document in request.documents])

    def _add_vectors(self, request: UpsertVectorsRequest) -> None:
        contract = self._resolve_contract(request)
        with _explain_undeclared_contract():
            self._index.add_vectors(
                request.ids, request.vectors, contract=contract, texts=request.texts, metadata=request.metadata
            )

    def _build_document(self, document: DocumentInput) -> Document:
        media = parse_media(document.text, document.modality, self._index.embedder)
        if media is None:
            return Document(document.id, document.text, document.title, document.metadata)
        return Document(document.id, media.caption, document.title, document.metadata, replace(media, caption=""))

    def _build_search_response(self, hits: Sequence[Hit], *, is_truncated: bool) -> Response:
        return build_json_response(
            {
                "hits": [hit.to_json() for hit in hits],
                "truncated": is_truncated,
                "fingerprint": self._index.contract.fingerprint,
            }
        )

    def _resolve_contract(self, request: ContractFields) -> Contract | None:
        """Return the contract that the request declares, if any. The caller checks whether the index accepts it."""
        if request.contract is None and request.fingerprint is None:
            return None

        candidates = [*list_source_contracts(self._index.states.state), *self._served_contracts]
        if request.contract is not None:
            if request.contract.keys() != set(CONTRACT_FIELDS):
                field_names = ", ".join(sorted(CONTRACT_FIELDS))
                raise ApiError(f"contract must have exactly these fields: {field_names}", param="contract")
            candidates = [Contract.from_json(request.contract)]
        if request.fingerprint is None:
            return candidates[0]

        for contract in candidates:
            if contract.fingerprint == request.fingerprint:
                return contract
        expected_fingerprint = candidates[0].fingerprint
        raise ContractMismatch(
            f"fingerprint {format_value(request.fingerprint)} is refused: expected {expected_fingerprint}. Send "
            "contract instead to see which fields differ.",
            [Difference("fingerprint", expected_fingerprint, request.fingerprint, [])],
        )


@contextmanager
def _explain_undeclared_contract() -> Iterator[None]:
    """Replace the Python advice of an UndeclaredContractError with the request fields that declare a contract."""
    try:
        yield
    except UndeclaredContractError as error:
        message = f"{error.cause}. Send the fingerprint or the contract of the model that produced it."
        raise ApiError(message, param="fingerprint") from error
