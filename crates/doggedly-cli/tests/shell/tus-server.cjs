// The reference tus server, storing in the folder given. Prints its port and runs until stdin closes.
const tools = require("node:module").createRequire(`${process.env.DOGGEDLY_TEST_TOOLS}/`);
const { Server } = tools("@tus/server");
const { FileStore } = tools("@tus/file-store");

const datastore = new FileStore({ directory: process.argv[2] });
const listener = new Server({ path: "/files", datastore }).listen(0, "127.0.0.1", () =>
  console.log(listener.address().port),
);
process.stdin.on("end", () => process.exit()).resume();
