/** Gives optional form fields an empty default, so that "Try it out" works with only a file. */
function clearFormExamples(spec) {
  const operations = Object.values(spec.paths).flatMap(Object.values);
  for (const form of operations.map(({ requestBody }) => requestBody?.content["multipart/form-data"])) {
    const fields = form ? spec.components.schemas[form.schema.$ref.split("/").pop()].properties : {};
    for (const field of Object.values(fields)) {
      if (field.format === "binary" || "default" in field) continue;
      delete field.examples;
      field.default = field.type === "array" ? [] : "";
    }
  }
}

const spec = await (await fetch("openapi.json")).json();
clearFormExamples(spec);
// Requests go to this page's base URL, which includes a proxy's path prefix.
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];
SwaggerUIBundle({ spec, dom_id: "#viewer", deepLinking: true, tryItOutEnabled: true, validatorUrl: null });
