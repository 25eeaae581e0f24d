<?php
// The official PHP SDK, as ../drivers.py describes.

[, $address, $id, $key, $secret, $masterKey] = $argv;
[$host, $port] = explode(':', $address);
$sdk = new Pusher\Pusher($key, $secret, $id, [
    'host' => $host, 'port' => $port, 'scheme' => 'http', 'encryption_master_key_base64' => $masterKey,
]);

while ($line = fgets(STDIN)) {
    $r = json_decode($line, true);
    $params = array_intersect_key($r, ['socket_id' => 1, 'info' => 1]);
    try {
        $answer = ['result' => match ($r['call']) {
            'trigger' => $sdk->trigger($r['channels'], $r['name'], $r['data'], $params),
            'batch' => $sdk->triggerBatch($r['events']),
            'send_to_user' => $sdk->sendToUser($r['user'], $r['name'], $r['data']),
            'channels' => $sdk->getChannels(['filter_by_prefix' => $r['prefix']] + $params),
            'channel' => $sdk->getChannelInfo($r['channel'], $params),
            'users' => $sdk->getPresenceUsers($r['channel']),
            'terminate' => $sdk->terminateUserConnections($r['user']),
            'authorize' => json_decode(isset($r['user'])
                ? $sdk->authorizePresenceChannel($r['channel'], $r['socket_id'], $r['user'], ['name' => 'Zoë'])
                : $sdk->authorizeChannel($r['channel'], $r['socket_id'])),
            'authenticate' => json_decode($sdk->authenticateUser($r['socket_id'], ['id' => $r['user']])),
            'webhook' => $sdk->webhook($r['headers'], $r['body'])->get_events(),
        }];
    } catch (Pusher\PusherException $error) {
        $answer = ['error' => $error->getMessage()];
    }
    echo json_encode($answer), "\n";
}
