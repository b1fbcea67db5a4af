// Call the API through a generated client.

import { client } from "./segsearch/client.gen";
import { addImage, addImages, confirm, deleteImage, query, search } from "./segsearch";

export async function callApi(baseUrl: string, key: string, file: Blob) {
  client.setConfig({ baseUrl, auth: key });

  const { data: addedImage } = await addImage({
    body: { file, id: "typescript/1", metadata: { by: "typescript" } },
    throwOnError: true,
  });
  await addImages({
    body: { files: [file], ids: ["typescript/2"], metadata: [{ by: "typescript batch" }] },
    throwOnError: true,
  });
  const { data: session } = await query({ body: { file }, throwOnError: true });

  const body = { concepts: [session.candidates[0].concept], filter: { by: "typescript" } };
  const path = { session_id: session.session_id };
  const { data: page } = await confirm({ path, body, throwOnError: true });
  const { error } = await confirm({ path: { session_id: "expired" }, body });

  const searchIds = [];
  for (const fields of [{ file }, { concepts: ["cat"], strict: true }]) {
    const filter = { by: "typescript batch" };
    const { data } = await search({ body: { ...fields, filter }, throwOnError: true });
    searchIds.push(data.results.map((result) => result.image_id));
  }
  await deleteImage({ path: { image_id: "typescript/2" }, throwOnError: true });

  const resultIds = page.results.map((result) => result.image_id);
  return [addedImage.status, page.concepts, resultIds, error?.code, searchIds];
}
