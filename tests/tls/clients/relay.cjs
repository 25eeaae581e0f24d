// node relay.cjs CA_FILE PLAIN_PORT TLS_PORT=SUITE...: joins a connection to each TLS port to one to the plain port.
const { once } = require("events");
const fs = require("fs");
const net = require("net");
const tls = require("tls");

async function relay(caFile, plainPort, ...wanted) {
  for (const [port, ciphers] of wanted.map((each) => each.split("="))) {
    const maxVersion = ciphers.startsWith("TLS_") ? "TLSv1.3" : "TLSv1.2";
    const ca = fs.readFileSync(caFile);
    const secure = tls.connect({ host: "127.0.0.1", port, servername: "localhost", ca, ciphers, maxVersion });
    await once(secure, "secureConnect");
    const plain = net.connect(plainPort, "127.0.0.1");
    await once(plain, "connect");
    plain.pipe(secure).pipe(plain);
  }
}

relay(...process.argv.slice(2));
