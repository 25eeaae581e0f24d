// relay CA_FILE PLAIN_PORT TLS_PORT=SUITE...: joins a connection to each TLS port to one to the plain port.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"os"
	"strings"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(os.Args[1])))
	for _, wanted := range os.Args[3:] {
		port, name, _ := strings.Cut(wanted, "=")
		config := &tls.Config{RootCAs: roots, ServerName: "localhost"}
		for _, suite := range tls.CipherSuites() {
			if suite.Name == name && strings.Contains(name, "ECDHE") {
				config.CipherSuites, config.MaxVersion = []uint16{suite.ID}, tls.VersionTLS12
			}
		}
		secure := must(tls.Dial("tcp", "127.0.0.1:"+port, config))
		plain := must(net.Dial("tcp", "127.0.0.1:"+os.Args[2]))
		go func() { must(io.Copy(secure, plain)) }()
		go func() { must(io.Copy(plain, secure)) }()
	}
	select {}
}
