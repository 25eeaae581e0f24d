import java.io.FileInputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.Socket;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.Arrays;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;

/** Relay CA_FILE PLAIN_PORT TLS_PORT=SUITE...: joins a connection to each TLS port to one to the plain port. */
public class Relay {
    public static void main(String[] args) throws Exception {
        var roots = KeyStore.getInstance("PKCS12");
        roots.load(null, null);
        var authority = CertificateFactory.getInstance("X.509").generateCertificate(new FileInputStream(args[0]));
        roots.setCertificateEntry("authority", authority);
        var trust = TrustManagerFactory.getInstance("PKIX");
        trust.init(roots);
        var context = SSLContext.getInstance("TLS");
        context.init(null, trust.getTrustManagers(), null);
        for (var wanted : Arrays.copyOfRange(args, 2, args.length)) {
            var parts = wanted.split("=");
            var secure = (SSLSocket) context.getSocketFactory().createSocket("127.0.0.1", Integer.parseInt(parts[0]));
            secure.setEnabledCipherSuites(new String[] {parts[1]});
            secure.startHandshake();
            var plain = new Socket("127.0.0.1", Integer.parseInt(args[1]));
            copy(plain, secure);
            copy(secure, plain);
        }
    }

    static void copy(Socket from, Socket to) {
        new Thread(() -> {
            try {
                from.getInputStream().transferTo(to.getOutputStream());
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }).start();
    }
}
