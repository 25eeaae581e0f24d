// The official Go SDK, as ../drivers.py describes.
package main

import (
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/pusher/pusher-http-go/v5"
)

type request struct {
	Call, Channel, Name, User, Body string
	Channels                        []string
	Data                            any
	SocketID                        *string `json:"socket_id"`
	Info, Prefix                    *string
	Events                          []request
	Headers                         map[string]string
}

func main() {
	sdk := &pusher.Client{
		Host: os.Args[1], AppID: os.Args[2], Key: os.Args[3], Secret: os.Args[4],
		EncryptionMasterKeyBase64: os.Args[5], HTTPClient: &http.Client{Timeout: time.Minute},
	}
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var r request
		if in.Decode(&r) != nil {
			return
		}
		if result, err := call(sdk, r); err != nil {
			out.Encode(map[string]any{"error": err.Error()})
		} else {
			out.Encode(map[string]any{"result": result})
		}
	}
}

func call(sdk *pusher.Client, r request) (any, error) {
	switch r.Call {
	case "trigger":
		return trigger(sdk, r)
	case "batch":
		var batch []pusher.Event
		for _, e := range r.Events {
			batch = append(batch, pusher.Event{Channel: e.Channel, Name: e.Name, Data: e.Data, SocketID: e.SocketID, Info: e.Info})
		}
		return sdk.TriggerBatch(batch)
	case "send_to_user":
		return nil, sdk.SendToUser(r.User, r.Name, r.Data)
	case "channels":
		return sdk.Channels(pusher.ChannelsParams{FilterByPrefix: r.Prefix, Info: r.Info})
	case "channel":
		return sdk.Channel(r.Channel, pusher.ChannelParams{Info: r.Info})
	case "users":
		return sdk.GetChannelUsers(r.Channel)
	case "authorize":
		if r.User == "" {
			return raw(sdk.AuthorizePrivateChannel(form(r)))
		}
		member := pusher.MemberData{UserID: r.User, UserInfo: map[string]string{"name": "Zoë"}}
		return raw(sdk.AuthorizePresenceChannel(form(r), member))
	case "authenticate":
		return raw(sdk.AuthenticateUser(form(r), map[string]any{"id": r.User}))
	case "webhook":
		headers := http.Header{}
		for name, value := range r.Headers {
			headers.Set(name, value)
		}
		webhook, err := sdk.Webhook(headers, []byte(r.Body))
		if err != nil {
			return nil, err
		}
		return webhook.Events, nil
	}
	panic("the Go SDK has no call " + r.Call)
}

func trigger(sdk *pusher.Client, r request) (any, error) {
	params, many := pusher.TriggerParams{SocketID: r.SocketID, Info: r.Info}, len(r.Channels) > 1
	switch {
	case r.Info != nil && many:
		return sdk.TriggerMultiWithParams(r.Channels, r.Name, r.Data, params)
	case r.Info != nil:
		return sdk.TriggerWithParams(r.Channels[0], r.Name, r.Data, params)
	case r.SocketID != nil && many:
		return nil, sdk.TriggerMultiExclusive(r.Channels, r.Name, r.Data, *r.SocketID)
	case r.SocketID != nil:
		return nil, sdk.TriggerExclusive(r.Channels[0], r.Name, r.Data, *r.SocketID)
	case many:
		return nil, sdk.TriggerMulti(r.Channels, r.Name, r.Data)
	}
	return nil, sdk.Trigger(r.Channels[0], r.Name, r.Data)
}

func form(r request) []byte {
	return []byte(url.Values{"socket_id": {*r.SocketID}, "channel_name": {r.Channel}}.Encode())
}

func raw(body []byte, err error) (any, error) {
	return json.RawMessage(body), err
}
