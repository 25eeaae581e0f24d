import com.pusher.client.Pusher;
import com.pusher.client.PusherOptions;
import com.pusher.client.channel.*;
import com.pusher.client.util.HttpChannelAuthorizer;
import com.pusher.client.util.HttpUserAuthenticator;
import java.util.Map;
import java.util.Set;

/** The official Java client: joins a channel of each kind as the user "jo", and prints what it sees. */
public class Listener implements PresenceChannelEventListener, PrivateEncryptedChannelEventListener {
    private static Pusher pusher;

    public static void main(String[] arguments) throws Exception {
        var authorizer = new HttpChannelAuthorizer(arguments[2]);
        var authenticator = new HttpUserAuthenticator(arguments[2]);
        authorizer.setHeaders(Map.of("X-User", "jo"));
        authenticator.setHeaders(Map.of("X-User", "jo"));
        pusher = new Pusher(arguments[1], new PusherOptions()
            .setHost("127.0.0.1").setWsPort(Integer.parseInt(arguments[0])).setUseTLS(false)
            .setChannelAuthorizer(authorizer).setUserAuthenticator(authenticator));

        var listener = new Listener();
        pusher.subscribe("java", listener, "e");
        pusher.subscribePrivate("private-java", listener, "e");
        pusher.subscribePrivateEncrypted("private-encrypted-java", listener, "e");
        pusher.subscribePresence("presence-java", listener, "e", "client-ping");
        pusher.user().bind("e", listener);
        pusher.signin();
        pusher.connect();
        System.in.read();
        System.exit(0);
    }

    public void onEvent(PusherEvent event) {
        say(event.getEventName(), event.getChannelName(), event.getData());
        if (event.getEventName().equals("client-ping")) {
            pusher.getPresenceChannel("presence-java").trigger("client-pong", "{\"to\":\"" + event.getUserId() + "\"}");
        }
    }

    public void onSubscriptionSucceeded(String channel) { say("subscribed", channel); }
    public void onUsersInformationReceived(String channel, Set<User> users) { say("here", "" + users.size()); }
    public void userSubscribed(String channel, User user) { say("joined", user.getId()); }
    public void userUnsubscribed(String channel, User user) { say("left", user.getId()); }
    public void onAuthenticationFailure(String message, Exception cause) { say("failed", message); }
    public void onDecryptionFailure(String event, String reason) { say("failed", reason); }

    private static void say(String... words) { System.out.println(String.join(" ", words)); }
}
