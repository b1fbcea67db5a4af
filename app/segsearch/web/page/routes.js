// Hash routes, such as `#/tree` and `#/photos?with=horse&with=person`.

export function parseRoute() {
  const [, view = "search", query] = location.hash.match(/^#\/(photos|concepts|tree)(\?.*)?$/) ?? [];
  return { view, concepts: [...new Set(new URLSearchParams(query).getAll("with"))] };
}

/** Returns the route of the images that contain all of `concepts`. */
export const buildImagesHash = (concepts) =>
  `#/photos?${new URLSearchParams(concepts.map((name) => ["with", name]))}`;
