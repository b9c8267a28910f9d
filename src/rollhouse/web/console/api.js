// Calls Rollhouse with the person's token, and keeps its clock.

export class ApiError extends Error {
  // The status is 0 if there was no answer.
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let clockOffset = 0;
export const now = () => Date.now() + clockOffset;
export const setClock = (seconds) => (clockOffset = seconds * 1000 - Date.now());

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (text) => sessionStorage.setItem("token", text),
  forget: () => sessionStorage.removeItem("token"),
};

export const get = async (path, signal) => parsed(await send(path, { signal }));
export const post = async (path, body, signal) => parsed(await postFor(path, body, signal));
export const postFor = (path, body, signal) => send(path, { method: "POST", body: JSON.stringify(body), signal });

// Resolves to `{ value }`, or to `{ error }` if this one request is refused. Any other failure is the whole page's.
export async function attempt(request) {
  try {
    return { value: await request };
  } catch (error) {
    if (!(error instanceof ApiError) || [0, 401].includes(error.status)) throw error;
    return { error: error.message };
  }
}

export function save(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}

async function send(path, options) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  let reply, body;
  try {
    reply = await fetch(path, { ...options, headers });
    body = await reply.blob();
  } catch {
    throw new ApiError(0, "Rollhouse does not answer");
  }
  if (reply.ok) return body;
  const reason = body.type === "application/json" && (await parsed(body)).error;
  throw new ApiError(
    reply.status,
    reason || `the request failed with the status ${reply.status}; see the log of \`run\``,
  );
}

// An integer that a double cannot hold keeps its digits.
async function parsed(blob) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(await blob.text(), (_, value, context) => (isRounded(value) ? (context?.source ?? value) : value));
}
