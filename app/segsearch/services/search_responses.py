"""Conversion of queries and result pages to their public response models."""

import io
from base64 import b64encode

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from segsearch import schemas
from segsearch.core.region_vectors import WHOLE_IMAGE_KEY
from segsearch.services.pagination import Page
from segsearch.services.search import Query
from segsearch.services.thumbnail_urls import UrlSigner


def to_query_response(query: Query) -> schemas.Query:
    analysis, proposal = query.analysis, query.proposal
    return schemas.Query(
        session_id=query.session_id,
        expires_at=query.expires_at,
        width=analysis.width,
        height=analysis.height,
        candidates=[
            schemas.Candidate.model_validate(
                {**vars(candidate.region), "region": index, "mask": _encode_mask_url(candidate.mask)}
            )
            for index, candidate in enumerate(query.candidates)
        ],
        suggestions=[schemas.Suggestion(concept=name, score=score) for name, score in proposal.suggestions],
        nodes=[list(node) for node in proposal.nodes],
    )


def to_results_response(page: Page, url_signer: UrlSigner) -> schemas.Results:
    results = [
        vars(result.record) | vars(result) | {"thumbnail_url": url_signer.build_thumbnail_url(result.record)}
        for result in page.results
    ]
    path = [{**vars(step), "node": [c for c in step.node if c != WHOLE_IMAGE_KEY]} for step in page.path]
    return schemas.Results.model_validate({**vars(page), "results": results, "path": path})


def _encode_mask_url(mask: NDArray[np.bool_]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG", transparency=0)
    return f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"
