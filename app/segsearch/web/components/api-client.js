// Client of the HTTP API.

/** A problem response, or a network error, which has no `status`. */
export class ApiError extends Error {
  constructor({ detail, code, status }, retryAfterSeconds = 0) {
    super(detail);
    Object.assign(this, { code, status, retryAfterSeconds });
  }

  /** Whether the same request can succeed later, or with another API key. */
  get isRetryable() {
    return !this.status || this.status === 401 || this.status >= 502 || this.retryAfterSeconds > 0;
  }
}

/** Dispatches an `unauthorized` event on each 401 response. */
export class ApiClient extends EventTarget {
  constructor({ url, key, collection }) {
    super();
    // Resolving against this module's URL keeps a proxy's path prefix.
    const baseUrl = url ? new URL(url, document.baseURI) : new URL("../..", import.meta.url);
    Object.assign(this, { baseUrl: baseUrl.href.replace(/\/$/, ""), key, collection });
  }

  /** Returns the absolute URL of `path`, such as a `thumbnail_url`. Falsy values of `query` are omitted. */
  buildUrl(path, query = {}) {
    const url = new URL(this.baseUrl + path);
    for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, value);
    return url.href;
  }

  /** Returns a copy that is not affected by later changes of `key` and `collection`. */
  clone() {
    return new ApiClient({ ...this, url: this.baseUrl });
  }

  getJson(path, query) {
    return this.#sendRequest("GET", path, { query });
  }

  postJson(path, json) {
    return this.#sendRequest("POST", path, { body: JSON.stringify(json), contentType: "application/json" });
  }

  /** Posts `fields` as a multipart form. An array becomes a repeated field. */
  async postForm(path, fields) {
    const body = new FormData();
    for (const [name, values] of Object.entries(fields)) {
      for (const value of [values].flat()) if (value != null) body.append(name, value);
    }
    const sendForm = () => this.#sendRequest("POST", path, { body });
    return fields.file ? this.#uploadFile(fields.file, sendForm) : sendForm();
  }

  deleteImage(imageId) {
    // Proxies decode percent-escapes and merge slashes in a path, but leave base64url unchanged.
    const query = { id_encoding: "base64url" };
    return this.#sendRequest("DELETE", `/images/${encodeBase64Url(imageId)}`, { query });
  }

  deleteConcept(name) {
    return this.#sendRequest("DELETE", `/concepts/${encodeURIComponent(name)}`);
  }

  /**
   * Calls `sendForm`, and reports a proxy's rejection of `file` as `too_large`.
   *
   * The rejection is a network error if the proxy closes the connection, or if the request is cross-origin,
   * because its 413 has no CORS headers. So after a network error, the upload is repeated once if a request
   * without a body succeeds.
   */
  async #uploadFile(file, sendForm, isRetry = false) {
    try {
      return await sendForm();
    } catch (error) {
      const isNetworkError = error.code === "unreachable";
      if (!isNetworkError && (error.status !== 413 || error.code)) throw error;
      if (isNetworkError && !isRetry) {
        await this.getJson("/collections");
        await file.slice(0, 1).arrayBuffer(); // Throws if the file was deleted or modified.
        return this.#uploadFile(file, sendForm, true);
      }
      const cause = isNetworkError ? "failed twice, and probably exceeds" : "exceeds";
      const detail =
        `The upload of ${file.size.toLocaleString("en")} bytes ${cause} the request body limit ` +
        "of a proxy in front of the server (client_max_body_size in nginx).";
      throw new ApiError({ code: "too_large", status: error.status, detail });
    }
  }

  async #sendRequest(method, path, { query, body, contentType } = {}) {
    const headers = {
      ...(this.key && { Authorization: `Bearer ${this.key}` }),
      ...(contentType && { "Content-Type": contentType }),
    };
    const url = this.buildUrl(path, { collection: this.collection, ...query });
    const response = await fetch(url, { method, headers, body }).catch(() => {
      const detail = `Connection to ${this.baseUrl} failed. Check your network.`;
      throw new ApiError({ code: "unreachable", detail });
    });
    const { status } = response;
    const isJson = response.headers.get("Content-Type")?.includes("json") && status !== 204;
    const content = await (isJson ? response.json() : response.blob());
    if (response.ok) return content;
    if (status === 401) this.dispatchEvent(new Event("unauthorized"));
    const problem = content.code ? content : { detail: `${method} ${path} returned HTTP status ${status}.` };
    throw new ApiError({ ...problem, status }, Number(response.headers.get("Retry-After")));
  }
}

/** Returns the unpadded base64url of the UTF-8 bytes of `text`. */
function encodeBase64Url(text) {
  const base64 = btoa(String.fromCharCode(...new TextEncoder().encode(text)));
  return base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}
