"""Query sessions and result pages that can make their own follow-up calls."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, Self

from segsearch import schemas
from segsearch.errors import NotFound

if TYPE_CHECKING:
    from segsearch.client.base import Client


class ResultPage(schemas.Results):
    """One page of results. A notebook displays it as thumbnails."""

    _client: Client
    _search: Callable[..., Self]

    @classmethod
    def from_results(cls, results: schemas.Results, client: Client, search: Callable[..., Self]) -> Self:
        """Wrap `results`. `search` repeats their search with the keyword argument `cursor`."""
        page = cls(**dict(results))
        page._client, page._search = client, search
        return page

    def get_next_page(self) -> Self | None:
        return self._search(cursor=self.next_cursor) if self.next_cursor else None

    def iter_results(self) -> Iterator[schemas.Result]:
        """Yield the results of this page and of all later pages, which are fetched on demand."""
        page: ResultPage | None = self
        while page is not None:
            yield from page.results
            page = page.get_next_page()

    def _repr_html_(self) -> str:
        figures = []
        for result in self.results:
            with suppress(NotFound):  # The image was deleted after the search.
                thumbnail = b64encode(self._client.get_thumbnail(result.image_id)).decode()
                figures.append(
                    '<figure style="margin:0;width:160px;overflow-wrap:anywhere">'
                    f'<img src="data:image/jpeg;base64,{thumbnail}" alt="" style="max-width:100%">'
                    f"<figcaption>{result.score:.3f} {escape(result.image_id)}</figcaption></figure>"
                )
        return f'<div style="display:flex;flex-wrap:wrap;gap:12px">{"".join(figures) or "No results."}</div>'


class QuerySession(schemas.Query):
    """A segmented query image, which can be searched for until `expires_at`."""

    _client: Client
    _options: dict[str, Any]

    @classmethod
    def from_query(cls, query: schemas.Query, client: Client) -> Self:
        session = cls(**dict(query))
        session._client, session._options = client, {}
        return session

    def confirm(self, **options: Any) -> ResultPage:
        """Search for the query image. `options` are the fields of `schemas.SearchOptions`."""
        results = self._client.confirm_query(self.session_id, **options)
        if not options.get("cursor"):
            self._options = options
        return ResultPage.from_results(results, self._client, partial(self.confirm, **options))

    def give_feedback(self, relevant: Sequence[str] = (), irrelevant: Sequence[str] = ()) -> ResultPage:
        """Label results by id, and return the first page of the last `confirm`, ranked again."""
        results = self._client.give_feedback(self.session_id, relevant, irrelevant)
        return ResultPage.from_results(results, self._client, partial(self.confirm, **self._options))
