// Serves the eStargz snapshotter to containerd. Debian packages its library and not its daemon.
//
//	stargzd SOCKET ROOT SETTINGS
//
// SETTINGS is a JSON object with fields of the library's service.Config.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net"
	"os"
	"strings"

	api "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/contrib/snapshotservice"
	"github.com/containerd/stargz-snapshotter/service"
	"google.golang.org/grpc"
)

func main() {
	var config service.Config
	settings := json.NewDecoder(strings.NewReader(os.Args[3]))
	settings.DisallowUnknownFields()
	if err := settings.Decode(&config); err != nil {
		log.Fatal(err)
	}
	snapshotter, err := service.NewStargzSnapshotterService(context.Background(), os.Args[2], &config)
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("unix", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	api.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(snapshotter))
	log.Fatal(server.Serve(listener))
}
