"""Routes for collections and their trees."""

from fastapi import APIRouter, Request

from segsearch import schemas
from segsearch.api import forms
from segsearch.api.dependencies import CollectionName, ServicesDependency
from segsearch.api.error_handlers import build_error_responses
from segsearch.api.policy import RoutePolicy
from segsearch.errors import Conflict

router = APIRouter(tags=["collections"], route_class=forms.StrictRoute)


@router.get("/tree", operation_id="get_tree")
@RoutePolicy("read")
def get_tree(services: ServicesDependency, collection: CollectionName) -> schemas.Tree:
    """Return the collection's tree: the sets of co-occurring concepts, and the nodes of images."""
    return services.collections.summarise_tree(collection)


@router.post("/tree/rebuild", operation_id="rebuild_tree")
@RoutePolicy("admin")
def rebuild_tree(services: ServicesDependency, collection: CollectionName) -> schemas.Tree:
    """Rebuild the tree now, and respond once it is active. The service also rebuilds automatically."""
    return services.collections.rebuild_tree(collection)


@router.get("/collections", operation_id="list_collections")
@RoutePolicy("read", collection_keys="any")
def list_collections(services: ServicesDependency, request: Request) -> schemas.Collections:
    """List the collections that the API key can access."""
    allowed_collection = request.state.key.collection if request.state.key else None
    return schemas.Collections(items=services.collections.list_collections(allowed_collection))


@router.post(
    "/collections",
    operation_id="create_collection",
    status_code=201,
    responses=build_error_responses(Conflict),
)
@RoutePolicy("admin", collection_keys="none")
def create_collection(services: ServicesDependency, body: schemas.NewCollection) -> schemas.Collection:
    """Create an empty collection."""
    return services.collections.create_collection(body.name)


@router.delete("/collections/{name}", operation_id="delete_collection", status_code=204)
@RoutePolicy("admin", collection_keys="none")
def delete_collection(services: ServicesDependency, name: str) -> None:
    """Delete a collection and all its images, and revoke the API keys restricted to it."""
    services.collections.delete_collection(name)
