// An application on Qdrant's Node client and OpenAI's Node SDK. Its argument is the settings as JSON.
// Each line of stdin is [method, ...arguments], and is answered on stdout by {result} or {error}.
const assert = require("node:assert");
const readline = require("node:readline");
const { QdrantClient } = require("@qdrant/js-client-rest");
const { OpenAI } = require("openai");

const MARK_ALL_POINTS = { set_payload: { payload: { is_marked: true }, filter: {} } };
const PAGE_SIZE = 10_000;

const settings = JSON.parse(process.argv[2]);
const { collection, limit } = settings;
const client = new QdrantClient({ url: settings.url, apiKey: settings.apiKey ?? undefined });
const openai = new OpenAI({ baseURL: settings.embeddingsUrl, apiKey: settings.embeddingsKey, maxRetries: 0 });

async function embedTexts(input, model) {
  const response = await openai.embeddings.create({ model, input });
  return response.data.map((item) => item.embedding);
}

async function buildPoints(notes) {
  const texts = notes.map(([, text]) => text);
  const vectors = await embedTexts(texts, settings.documentModel);
  return notes.map(([id, text, tenant], index) => ({ id, vector: vectors[index], payload: { text, tenant } }));
}

function listMatches(response) {
  return response.points.map((point) => [point.id, point.payload.text, point.score]);
}

const methods = {
  async openCollection() {
    const vectors = { size: settings.dimension, distance: "Cosine" };
    if (!(await client.collectionExists(collection)).exists) {
      await client.createCollection(collection, { vectors });
    }
    const info = await client.getCollection(collection);
    assert.partialDeepStrictEqual(info.config.params.vectors, vectors);
  },

  async writeNotes(notes) {
    await client.upsert(collection, { points: await buildPoints(notes) });
  },

  async searchNotes(text, tenant) {
    const [query] = await embedTexts([text], settings.queryModel);
    const filter = { must: [{ key: "tenant", match: { value: tenant } }] };
    return listMatches(await client.query(collection, { query, filter, limit, with_payload: true }));
  },

  async deleteNotes(points) {
    await client.delete(collection, { points, wait: true });
  },

  async listTexts() {
    const { points } = await client.scroll(collection, { limit: PAGE_SIZE });
    return Object.fromEntries(points.map((point) => [point.id, point.payload.text]));
  },

  async upsertInBatch(notes) {
    const upserts = (await buildPoints(notes)).map((point) => ({ upsert: { points: [point] } }));
    await client.batchUpdate(collection, { operations: [MARK_ALL_POINTS, ...upserts], wait: true });
  },

  async updateVectorsInBatch(notes) {
    const points = (await buildPoints(notes)).map(({ id, vector }) => ({ id, vector }));
    await client.batchUpdate(collection, { operations: [MARK_ALL_POINTS, { update_vectors: { points } }], wait: true });
  },

  async searchWithPrefetches(texts) {
    const vectors = await embedTexts(texts, settings.queryModel);
    const request = vectors.reduceRight((prefetch, query) => ({ query, prefetch, limit }), undefined);
    return listMatches(await client.query(collection, { ...request, with_payload: true }));
  },

  async searchInBatch(texts) {
    const vectors = await embedTexts(texts, settings.queryModel);
    const searches = vectors.map((query) => ({ query, limit, with_payload: true }));
    return (await client.queryBatch(collection, { searches })).map(listMatches);
  },
};

async function serveCalls() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const [method, ...parameters] = JSON.parse(line);
    try {
      console.log(JSON.stringify({ result: (await methods[method](...parameters)) ?? null }));
    } catch (error) {
      console.log(JSON.stringify({ error: `${error.status} ${error.data?.status?.error ?? error.message}` }));
    }
  }
  process.exit();
}

serveCalls();
