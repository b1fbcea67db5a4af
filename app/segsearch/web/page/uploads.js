// Uploads selected or dropped files, with the ids and exclusions of `segsearch add`.

import { createButton } from "../components/controls.js";
import { formatCount, h, setChildren } from "../components/dom.js";

const UPLOAD_CONCURRENCY = 3;
const MAX_ATTEMPTS = 5;
const NON_IMAGE_MEDIA_TYPE = /^(video|audio|text)\//;

// `segsearch add` reads the same file: regular expressions by kind of path, then by origin.
const exclusionRules = await (await fetch(new URL("../excluded-paths.json", import.meta.url))).json();
const EXCLUDED_PATH = new RegExp(Object.values(exclusionRules).flatMap(Object.values).join("|"));

/** Tests each lower-case "parent/name" below the root directory of `path`. A directory's name ends in "/". */
function isExcluded(path) {
  const names = path.toLowerCase().split("/");
  const getSuffix = (index) => (index < names.length - 2 ? "/" : "");
  return names
    .slice(1)
    .some((name, index) => EXCLUDED_PATH.test(`${names[index]}/${name}${getSuffix(index)}`));
}

const createUpload = (file, path) => ({ file, id: path.normalize("NFC") });

export const listSelectedFiles = (files) =>
  files.map((file) => createUpload(file, file.webkitRelativePath || file.name));

export async function listDroppedFiles({ items, files }) {
  const entries = [...items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  return entries.length ? walkEntries(entries) : listSelectedFiles([...files]);
}

async function walkEntries(entries) {
  const outcomes = await Promise.allSettled(
    entries.map(async (entry) => {
      if (entry.isDirectory) return walkEntries(await readDirectory(entry));
      const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
      return createUpload(file, entry.fullPath.slice(1));
    }),
  );
  // An unreadable entry is listed with a null `file`, so that it is reported as failed.
  return outcomes.flatMap(
    ({ value }, index) => value ?? createUpload(null, entries[index].fullPath.slice(1)),
  );
}

async function readDirectory(directory) {
  const reader = directory.createReader();
  const entries = [];
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return entries;
    entries.push(...batch);
  }
}

/** Uploads files concurrently, and shows the progress and each failure. */
export class UploadQueue {
  #api;
  #onDone;
  #queue = [];
  #workerCount = 0;
  #fileCount = 0;
  #countsByStatus;
  #progressBar = h("progress", { "aria-label": "Files uploaded" });
  #status = h("p", { role: "status" });
  #messages = h("ul", { class: "upload-messages" });
  #stopButton = createButton("Stop", () => (this.#queue = []));
  element = h(
    "div",
    { class: "uploads stack", hidden: true },
    h("div", { class: "row" }, this.#status, this.#stopButton),
    this.#progressBar,
    this.#messages,
  );

  constructor(api, onDone) {
    this.#api = api;
    this.#onDone = onDone;
    addEventListener("beforeunload", (event) => this.#workerCount && event.preventDefault());
  }

  enqueueFiles(uploads) {
    if (!this.#workerCount) {
      this.#countsByStatus = { added: 0, unchanged: 0, skipped: 0, failed: 0 };
      this.#progressBar.value = this.#fileCount = 0;
      setChildren(this.#messages);
    }
    // The files go to the current collection, even if the user selects another before they are sent.
    const api = this.#api.clone();
    this.#queue = this.#queue.concat(uploads.map((upload) => ({ ...upload, api })));
    this.#progressBar.max = this.#fileCount += uploads.length;
    this.element.hidden = false;
    for (let n = this.#workerCount; n < UPLOAD_CONCURRENCY; n++) this.#runWorker();
  }

  async #runWorker() {
    this.#workerCount++;
    this.#renderProgress();
    for (let upload; (upload = this.#queue.shift()); this.#renderProgress()) {
      const status = await this.#uploadFile(upload).catch((error) => this.#handleError(upload, error));
      this.#countsByStatus[status] = (this.#countsByStatus[status] ?? 0) + 1;
      this.#progressBar.value++;
    }
    this.#workerCount--;
    this.#renderProgress();
    if (!this.#workerCount) this.#onDone();
  }

  async #uploadFile({ api, file, id }) {
    if (isExcluded(id) || NON_IMAGE_MEDIA_TYPE.test(file?.type)) return "skipped";
    if (!file) throw new Error("The browser cannot read this path.");
    try {
      return (await retryRequest(() => api.postForm("/images", { file, id }))).status;
    } catch (error) {
      if (error.code !== "conflict") throw error;
      // Cameras reuse file names. Without `id`, the server uses the content hash.
      const image = await retryRequest(() => api.postForm("/images", { file }));
      this.#addMessage(id, `Another image has this id, so the file was stored as ${image.image_id}.`);
      return image.status;
    }
  }

  #handleError({ file, id }, error) {
    if (error.code === "not_a_photo" && !/^image\/(?!svg)/.test(file.type)) return "skipped";
    if (["unauthorized", "forbidden"].includes(error.code)) this.#queue = [];
    this.#addMessage(id, error.message);
    return "failed";
  }

  #addMessage(id, text) {
    this.#messages.append(h("li", {}, h("strong", {}, id), " ", text));
  }

  #renderProgress() {
    const processedCount = this.#progressBar.value;
    const counts = Object.entries(this.#countsByStatus).filter(([, count]) => count);
    const summary = counts.map(([status, count]) => `${count} ${status}`).join(", ");
    const finalState = processedCount < this.#fileCount ? "Stopped" : "Done";
    const state = this.#workerCount
      ? `${processedCount} of ${formatCount(this.#fileCount, "file")}`
      : finalState;
    setChildren(this.#status, h("strong", {}, state), summary && ` · ${summary}`);
    this.#stopButton.hidden = !this.#workerCount;
  }
}

/** Retries `sendRequest` with linear backoff while the response has a Retry-After header. */
async function retryRequest(sendRequest) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await sendRequest();
    } catch (error) {
      if (!error.retryAfterSeconds || attempt === MAX_ATTEMPTS) throw error;
      await new Promise((resolve) => setTimeout(resolve, 1000 * error.retryAfterSeconds * attempt));
    }
  }
}
